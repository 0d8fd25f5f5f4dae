// The list of messages, with its search, filters and pages.

/** @import { Exchange, Message, Parameters } from "./api.js" */
import * as api from "./api.js";
import * as format from "./format.js";
import { openMessage } from "./message.js";
import { announceChange, byId, causeOf, choices, confirm, draw, field, make, setText, toast } from "./page.js";

const PAGE_SIZE = 25;
const REPLAY_CONSEQUENCE = "Those that are due are released at once, and parked again if they still fail.";

let state = "Pending";
/** @type {Map<string, {label: string, parameters: Parameters}>} */
const filters = new Map();
/** The cursor of each page after the first, up to the one shown. @type {string[]} */
let trail = [];
/** @type {Message[]} */
let shown = [];
/** @type {AbortController | undefined} */
let loading;
let loadedAt = 0;
let loadTime = 0;
/** @type {string | undefined} */
let vhost;
/** @type {Exchange[]} */
let exchanges = [];
/** How far the sidecar's clock is ahead of the browser's. */
let clockOffset = 0;

/** @returns {Parameters} */
const selection = () => Object.assign({ vhost }, ...Array.from(filters.values(), (filter) => filter.parameters));

function startOver() {
  trail = [];
  return load();
}

/** @param {Exchange} entry */
export function narrowToExchange({ vhost, exchange, pending }) {
  filters.set("exchange", { label: exchange, parameters: { vhost, exchange } });
  if (pending === 0) state = "Parked";
  startOver();
}

/**
 * @param {number} from
 * @param {number} before
 */
export function narrowToSpan(from, before) {
  const label = `${format.day(from)} ${format.hour(from)} – ${format.day(before)} ${format.hour(before)}`;
  filters.set("span", { label, parameters: { due_from: from, due_before: before } });
  state = "Pending";
  startOver();
}

/** @param {string} name */
function removeFilter(name) {
  filters.delete(name);
  if (name === "search") field("search-text").value = "";
  startOver();
}

/**
 * @param {{vhost: string | undefined, exchanges: Exchange[], now: number}} scope
 * @param {boolean} isStale Whether something is known to have changed.
 */
export function refreshList(scope, isStale) {
  const isNewVhost = scope.vhost !== vhost;
  ({ vhost, exchanges } = scope);
  clockOffset = scope.now - Date.now();
  drawTimes();
  // A filter may take a scan of the store, which must not run again and again by itself.
  const isRested = !loading && !filters.has("search") && Date.now() - loadedAt > 20 * loadTime;
  if (isNewVhost) removeFilter("exchange");
  else if (isStale || isRested) load();
}

async function load() {
  loading?.abort();
  const { signal } = (loading = new AbortController());
  drawControls();
  const [started, slow] = [Date.now(), setTimeout(() => setText("list-note", "Searching…", "faint"), 400)];
  const parameters = { ...selection(), state: state.toLowerCase(), limit: PAGE_SIZE, after: trail.at(-1) };
  const failed = (/** @type {unknown} */ error) => ({ messages: [], next: null, warning: causeOf(error) });
  const page = await api.list(parameters, signal).catch(failed);
  clearTimeout(slow);
  if (signal.aborted) return;
  [loading, loadedAt, loadTime] = [undefined, Date.now(), Date.now() - started];
  drawPage(page);
}

function drawControls() {
  choices("states", ["Pending", "Parked"], state, (label) => {
    state = label;
    startOver();
  });
  const title = "Remove this filter";
  draw("filters", [...filters], () =>
    Array.from(filters, ([name, { label }]) =>
      make("button", { className: "small", title, onclick: () => removeFilter(name) }, `✕ ${label}`),
    ),
  );
}

/** @param {api.Page} page */
function drawPage({ messages, next, warning }) {
  shown = messages;
  setText("last-column", state === "Parked" ? "Why it is parked" : "Body");
  draw("message-rows", messages, () => messages.map(row));
  drawTimes();
  const empty = `No ${state.toLowerCase()} messages${filters.size ? " match" : ""}.`;
  const note = messages.length ? `Page ${trail.length + 1}, in due order` : empty;
  setText("list-note", warning ?? note, warning ? "warn" : "faint");
  byId("replay-all").hidden = state !== "Parked" || messages.length === 0;
  turnsPage("earlier", trail.length ? trail.slice(0, -1) : null);
  turnsPage("later", next ? [...trail, next] : null);
}

/**
 * @param {string} id
 * @param {string[] | null} target
 */
function turnsPage(id, target) {
  field(id).disabled = target === null;
  byId(id).onclick = () => {
    trail = target ?? trail;
    load();
  };
}

/** @param {Message} message */
function row(message) {
  const { parked } = message;
  const due = make("span", { className: "faint" }, format.moment(message.due_ms));
  /** @type {(text: string, className?: string) => HTMLElement} */
  const cell = (text, className = "") => make("td", { title: text, className }, text);
  return make(
    "tr",
    { onclick: () => openMessage(message.id) },
    make("td", {}, make("button", { className: "link" }), due),
    make("td", { title: `${message.exchange} in vhost ${message.vhost}` }, message.exchange),
    cell(format.text(message.routing_key)),
    cell(format.text(message.key)),
    parked ? cell(`${parked.reason}: ${parked.detail}`, "warn") : cell(format.text(message.body), "mono faint"),
  );
}

function drawTimes() {
  byId("message-rows")
    .querySelectorAll("button")
    .forEach((button, index) => (button.textContent = format.relative(shown[index].due_ms, Date.now() + clockOffset)));
}

async function replayAll() {
  const selected = selection();
  const parkedIn = exchanges.filter((exchange) => exchange.parked > 0).map((exchange) => exchange.vhost);
  /** @param {boolean} dry_run */
  const replay = async (dry_run) => {
    let total = 0;
    // A change applies to one vhost.
    for (const vhost of selected.vhost ? [selected.vhost] : new Set(parkedIn)) {
      total += (await api.change("parked/replay", { ...selected, vhost, dry_run })).count;
    }
    return format.counted(total, "message");
  };
  try {
    if (await confirm(`Replay ${await replay(true)}?`, REPLAY_CONSEQUENCE, "Replay")) {
      toast(`Replayed ${await replay(false)}.`);
    }
  } catch (error) {
    toast(causeOf(error));
  }
  announceChange();
}

byId("replay-all").onclick = replayAll;
byId("search").onsubmit = (event) => {
  event.preventDefault();
  const [name, value] = [field("search-field").value, field("search-text").value];
  if (value === "") return removeFilter("search");
  filters.set("search", { label: `${name.replace("_", " ")}: ${value}`, parameters: { [name]: value } });
  startOver();
};
