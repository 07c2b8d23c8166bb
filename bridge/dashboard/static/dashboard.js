// Whatever comes from the server enters the page through `element`, and so only ever as text.

const REFRESH_MS = 2000;
const CHART = { width: 200, height: 26 };
const DETAILS = ["body", "error", "queue", "routing_key", "failed_at", "id", "message_id", "traceback"];

const find = (selector) => document.querySelector(selector);
// Bulk actions use the filter whose result is on show, not what has been typed since.
let shownFilter = {};

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const row = (...cells) =>
  element("tr", "", ...cells.map((it) => (it instanceof Node ? it : element("td", "", it || "–"))));

async function ask(path, body) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`api/${path}`, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: body && JSON.stringify(body),
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { status: response.status });
  return answer;
}

function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

function chart(history) {
  const [[first], [last]] = [history[0], history.at(-1)];
  const peak = Math.max(...history.map(([, count]) => count));
  const points = history.map(([time, count]) => [
    ((time - first) / (last - first || 1)) * CHART.width,
    (1 - count / (peak || 1)) * CHART.height,
  ]);
  const draw = (tag, attributes) => {
    const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => shape.setAttribute(name, value));
    return shape;
  };
  const picture = draw("svg", { ...CHART, "aria-hidden": true });
  picture.append(
    draw("polygon", { points: [[0, CHART.height], ...points, [points.at(-1)[0], CHART.height]] }),
    draw("polyline", { points }),
  );
  const caption = `peak ${peak.toLocaleString("en")} in ${duration(last - first)}`;
  return element("td", "", element("div", "chart quiet", picture, caption));
}

function queueRow(queue) {
  const count = (value, isBad) =>
    element("td", `number ${value && isBad ? "bad" : ""}`, value?.toLocaleString("en") ?? "–");
  return row(
    queue.queue,
    queue.transport,
    count(queue.ready, queue.is_unrouted),
    count(queue.delayed),
    count(queue.in_progress),
    count(queue.failed, true),
    element("td", "number", queue.oldest ? duration(queue.oldest) : "–"),
    chart(queue.history),
  );
}

async function showQueues() {
  let problems;
  try {
    const { queues, errors } = await ask("queues");
    const isShown = (it) => !it.is_unrouted || it.history.some(([, count]) => count);
    find("#queues tbody").replaceChildren(...queues.filter(isShown).map(queueRow));
    find("#updated").textContent = `Updated at ${new Date().toLocaleTimeString("en-GB")}`;
    problems = Object.entries(errors).map(([name, error]) => `Cannot count ${name}: ${error}`);
  } catch (error) {
    problems = [`The dashboard does not answer: ${error.message}`];
  }
  find("#outages").replaceChildren(...problems.map((text) => element("p", "", text)));
  setTimeout(showQueues, REFRESH_MS);
}

function showTopology({ project, transports, routes, handlers }) {
  find("#project").textContent = project;
  const routedTo = (name) => routes.filter((it) => it.transports.includes(name)).map((it) => it.message);
  find("#topology tbody").replaceChildren(
    ...transports.map((it) =>
      row(it.name, routedTo(it.name).join("\n"), it.exchange, it.queues.join("\n").replaceAll("<-", "←"), it.broker),
    ),
  );
  const byHandler = Map.groupBy(handlers, (it) => `${it.message} ${it.handler}`);
  find("#handlers tbody").replaceChildren(
    ...[...byHandler.values()].map((same) => row(same[0].message, same[0].handler, same.map((it) => it.bus).join(", "))),
  );
  find("#filter select").append(...transports.map((it) => new Option(it.name)));
}

const folded = (text) => element("details", "", element("summary", "", "show"), text);

function failedMessage(message) {
  const button = (label, className, verb) => {
    const made = element("button", className, label);
    made.addEventListener("click", () => act(verb, { ...shownFilter, id: message.id }));
    return made;
  };
  const summary = element(
    "summary",
    "",
    element("strong", "", message.name ?? "(no name)"),
    element("span", "bad", message.error ?? ""),
    element("span", "quiet", `${message.attempts} attempt${message.attempts === 1 ? "" : "s"}`),
    button("Retry", "", "retry"),
    button("Remove", "danger", "remove"),
  );
  const details = DETAILS.filter((key) => message[key]).flatMap((key) => [
    element("dt", "", key.replace("_", " ")),
    element("dd", "", key === "traceback" ? folded(message[key]) : message[key]),
  ]);
  return element("details", "", summary, element("dl", "", ...details));
}

async function showFailed(filter) {
  let messages = [];
  let note;
  try {
    const answer = await ask("failed", filter);
    [messages, shownFilter] = [answer.messages, filter];
    if (answer.has_more) note = `These are the first ${messages.length}. More match.`;
    if (!messages.length) note = "No failed message matches.";
  } catch (error) {
    note = `Cannot list them: ${error.message}`;
  }
  find("#failed").replaceChildren(...messages.map(failedMessage), element("p", "quiet", note ?? ""));
  find("#retry-all").disabled = find("#remove-all").disabled = !messages.length;
}

async function act(verb, filter) {
  const subject = filter.id ? "this message" : "every message that matches, shown or not,";
  if (verb === "remove" && !confirm(`Remove ${subject} for good?`)) return;
  find("#outcome").textContent = "Working…";
  try {
    const { done, kept } = await ask(`failed/${verb}`, filter);
    const reasons = Object.entries(kept).map(([reason, count]) => ` Kept ${count}: ${reason}.`);
    find("#outcome").textContent = `${verb === "retry" ? "Retried" : "Removed"} ${done}.${reasons.join("")}`;
  } catch (error) {
    find("#outcome").textContent = `That failed: ${error.message}`;
  }
  await showFailed(shownFilter);
}

async function start() {
  try {
    showTopology(await ask("topology"));
  } catch (error) {
    const isFirstVisit = error.status === 401 && !sessionStorage.getItem("token");
    find("#login-problem").textContent = isFirstVisit ? "" : error.message;
    find("#login").hidden = false;
    return;
  }
  [find("#login").hidden, find("main").hidden] = [true, false];
  showQueues();
  showFailed({});
}

function onSubmit(selector, handle) {
  find(selector).addEventListener("submit", (event) => {
    event.preventDefault();
    handle(Object.fromEntries(new FormData(event.target)));
  });
}

onSubmit("#login", ({ token }) => {
  sessionStorage.setItem("token", token.trim());
  start();
});
onSubmit("#filter", showFailed);
find("#retry-all").addEventListener("click", () => act("retry", { ...shownFilter, all: true }));
find("#remove-all").addEventListener("click", () => act("remove", { ...shownFilter, all: true }));
start();
