"""Whether services fit together: all that is sent arrives, and is understood where it does."""

from collections.abc import Iterator, Sequence

from bridge.inspection.contract import Inlet, Outlet
from bridge.inspection.lint import Finding
from bridge.inspection.services import Service
from bridge.text import closest

_PROBLEMS_SHOWN = 5


def findings_across(services: Sequence[Service]) -> Iterator[Finding]:
    outlets = [(service, outlet) for service in services for outlet in service.outlets]
    inlets = [(service, inlet) for service in services for inlet in service.inlets]
    for service in services:
        yield from (Finding(level, f"{service.name}: {text}") for level, text in service.findings)
    yield from _clashing_exchanges([*outlets, *inlets])
    yield from _shared_queues(inlets)
    for producer, outlet in outlets:
        takers = [(consumer, inlet) for consumer, inlet in inlets if inlet.takes(outlet)]
        if not takers and outlet.exchange:
            yield _unbound(producer, outlet, [inlet for _, inlet in inlets])
        for consumer, inlet in takers:
            yield from _misreadings(producer, outlet, consumer, inlet)
    for consumer, inlet in inlets:
        yield from _idle_bindings(consumer, inlet, [outlet for _, outlet in outlets])


def _clashing_exchanges(endpoints: Sequence[tuple[Service, Inlet | Outlet]]) -> Iterator[Finding]:
    kinds: dict[tuple[str, str], dict[str, str]] = {}
    for service, it in endpoints:
        if it.exchange:
            kinds.setdefault((it.place, it.exchange), {}).setdefault(it.exchange_type, service.name)
    for (_, exchange), users in kinds.items():
        if len(users) > 1:
            uses = " and ".join(f"{kind} in {name}" for kind, name in users.items())
            yield Finding("error", f"The exchange '{exchange}' is {uses}. Give it one type.")


def _shared_queues(inlets: Sequence[tuple[Service, Inlet]]) -> Iterator[Finding]:
    owners: dict[tuple[str, str], Service] = {}
    for service, inlet in inlets:
        owner = owners.setdefault((inlet.place, inlet.queue), service)
        if owner is not service and inlet.exchange:
            yield Finding(
                "warning",
                f"{owner.name} and {service.name} both consume the queue '{inlet.queue}', so each "
                "message reaches only one of them. Give each service a queue of its own.",
            )


def _unbound(producer: Service, outlet: Outlet, inlets: Sequence[Inlet]) -> Finding:
    key = outlet.routing_keys[0]
    text = (
        f"{producer.name} sends {outlet.message} with the key '{key}', which no queue binds on "
        f"the exchange '{outlet.exchange}'."
    )
    if outlet.has_php_peer:
        return Finding("note", f"{text} Its Symfony peer may.")
    bound = {key for it in inlets if it.exchange == outlet.exchange for key in it.binding_keys}
    return Finding("error", f"{text} Add it to a queue's binding_keys.{_nearest(key, bound)}")


def _idle_bindings(consumer: Service, inlet: Inlet, outlets: Sequence[Outlet]) -> Iterator[Finding]:
    sent = {key for it in outlets if it.exchange == inlet.exchange for key in it.routing_keys}
    for key in inlet.idle_keys(outlets):
        yield Finding(
            "note" if inlet.has_php_peer else "warning",
            f"{consumer.name} binds '{key}' to its queue '{inlet.queue}', which matches "
            f"nothing that is sent to the exchange '{inlet.exchange}'.{_nearest(key, sent)}",
        )


def _nearest(key: str, others: set[str]) -> str:
    close = closest(key, others)
    return "" if close is None else f" The nearest is '{close}'."


def _misreadings(
    producer: Service, outlet: Outlet, consumer: Service, inlet: Inlet
) -> Iterator[Finding]:
    subject = f"{outlet.message} from {producer.name}"
    if outlet.has_untried_types and consumer is not producer:
        yield Finding(
            "warning",
            f"Whether {consumer.name} can read {subject} is not checked in full: a pattern or "
            f"validator of {outlet.class_name} refuses all that was tried. Give it `examples`.",
        )
    if not outlet.samples:
        return
    reading = consumer.read(inlet, outlet)
    for problem in reading.problems[:_PROBLEMS_SHOWN]:
        yield Finding("error", f"{consumer.name} cannot read {subject}: {problem.rstrip('.')}.")
    if reading.problems:
        return
    if not reading.is_handled and not inlet.ignores_unknown:
        lack = "handler" if reading.class_name else "class"
        wire_name = outlet.samples[0][1].get("type", outlet.message)
        alias = f" It is sent as '{wire_name}'." if wire_name != outlet.message else ""
        yield Finding(
            "error",
            f"{consumer.name} has no {lack} for {subject}, and would park it in the queue "
            f"'{inlet.queue}'.{alias} Handle it, narrow the binding, or set "
            "`unknown_messages: ignore`.",
        )
    unwritten, unread = (
        _missing_from(outlet.fields, reading.fields),
        _missing_from(reading.fields, outlet.fields),
    )
    if unwritten and unread:
        yield Finding(
            "warning",
            f"{consumer.name} takes the default for {', '.join(unwritten)} in {subject}, which "
            f"has {', '.join(unread)} instead. If that is a renamed field, add an `upgrade`.",
        )


def _missing_from(present: Sequence[str], wanted: Sequence[str]) -> list[str]:
    def plain(name: str) -> str:
        return name.replace("_", "").lower()

    return [name for name in wanted if plain(name) not in map(plain, present)]
