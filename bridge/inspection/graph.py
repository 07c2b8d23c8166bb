"""Who sends what to whom, as a Mermaid flowchart."""

import re
from collections.abc import Iterator, Sequence

from bridge.inspection.services import Service

_SHAPES = {"service": "[{}]", "exchange": "{{{{{}}}}}", "queue": "[({})]", "gap": "([{}])"}


class _Chart:
    def __init__(self) -> None:
        self._nodes: dict[tuple[str, ...], str] = {}
        self._arrows: dict[tuple[str, str, str], list[str]] = {}

    def node(self, kind: str, title: str, place: str = "") -> str:
        return self._nodes.setdefault((kind, title, place), f"{kind}{len(self._nodes)}")

    def arrow(self, start: str, end: str, label: str = "", line: str = "-->") -> None:
        self._arrows.setdefault((start, line, end), []).append(label)

    def lines(self) -> Iterator[str]:
        for (kind, title, _), name in self._nodes.items():
            yield name + _SHAPES[kind].format(_quoted([title]))
        for (start, line, end), labels in self._arrows.items():
            text = f"|{_quoted(labels)}|" if any(labels) else ""
            yield f"{start} {line}{text} {end}"


def mermaid(services: Sequence[Service]) -> str:
    chart = _Chart()
    inlets = [(service, inlet) for service in services for inlet in service.inlets]
    for service in services:
        chart.node("service", service.name)
    for producer in services:
        sender = chart.node("service", producer.name)
        for outlet in producer.outlets:
            via = sender
            if outlet.exchange:
                via = chart.node("exchange", outlet.exchange, outlet.place)
                chart.arrow(sender, via, outlet.message)
            takers = [inlet for _, inlet in inlets if inlet.takes(outlet)]
            for inlet in takers:
                chart.arrow(via, chart.node("queue", inlet.queue, inlet.place), outlet.message)
            if not takers:
                chart.arrow(via, chart.node("gap", "no queue"), outlet.message, "-.->")
    outlets = [outlet for service in services for outlet in service.outlets]
    for consumer, inlet in inlets:
        queue = chart.node("queue", inlet.queue, inlet.place)
        chart.arrow(queue, chart.node("service", consumer.name))
        if inlet.exchange:
            for key in inlet.idle_keys(outlets):
                exchange = chart.node("exchange", inlet.exchange, inlet.place)
                chart.arrow(exchange, queue, f"{key} (no sender)", "-.->")
    return "\n    ".join(["flowchart LR", *chart.lines()])


def _quoted(lines: Sequence[str]) -> str:
    """Mermaid reads markup in labels, so all but plain characters are written as entities."""
    escaped = (re.sub(r"[^\w .()-]", lambda it: f"#{ord(it[0])};", line) for line in lines)
    return f'"{"<br>".join(dict.fromkeys(escaped))}"'
