// The totals, and the table of exchanges.

/** @import { Exchange, Message } from "./api.js" */
import * as api from "./api.js";
import * as format from "./format.js";
import { narrowToExchange } from "./list.js";
import { announceChange, causeOf, draw, make, setText, toast } from "./page.js";

const MOST_EXCHANGES = 200;
/** A message that is overdue by less is just being released. */
const LATE = 2000;

/**
 * @param {Exchange[]} exchanges
 * @param {Message | undefined} next
 * @param {number} now
 */
export function drawTiles(exchanges, next, now) {
  /** @param {keyof api.Counts} name */
  const total = (name) => exchanges.reduce((sum, exchange) => sum + exchange[name], 0);
  const [pending, parked, bytes] = [total("pending"), total("parked"), total("pending_bytes")];
  const waitedFor = exchanges.filter((exchange) => exchange.pending > 0).length;
  const paused = exchanges.filter((exchange) => exchange.paused).length;

  setText("pending", format.number(pending));
  setText("pending-note", `for ${format.counted(waitedFor, "exchange")}${paused ? `, ${paused} paused` : ""}`);
  setText("next", next ? format.relative(next.due_ms, now) : "–", next && next.due_ms < now - LATE ? "warn" : "");
  setText("next-note", next ? `to ${next.exchange}` : "nothing is waiting");
  setText("parked", format.number(parked), parked ? "warn" : "");
  setText("parked-note", parked ? "could not be delivered" : "nothing needs attention");
  setText("stored", format.size(bytes));
  setText("stored-note", pending ? `${format.size(bytes / pending)} per pending message` : "no pending messages");
}

/**
 * @param {Exchange[]} exchanges
 * @param {boolean} showVhost
 */
export function drawExchanges(exchanges, showVhost) {
  const shown = exchanges.toSorted((a, b) => b.pending + b.parked - a.pending - a.parked).slice(0, MOST_EXCHANGES);
  const cut = shown.length < exchanges.length ? `the ${shown.length} largest of ${format.number(exchanges.length)}` : "";
  setText("exchanges-note", shown.length ? cut : "none has messages");
  draw("exchange-rows", [shown, showVhost], () => shown.map((exchange) => row(exchange, showVhost)));
}

/**
 * @param {Exchange} entry
 * @param {boolean} showVhost
 */
function row(entry, showVhost) {
  const { vhost, exchange, pending, parked, paused } = entry;
  const name = make("button", { className: "link", onclick: () => narrowToExchange(entry) }, exchange);
  const pause = make("button", { className: "small", onclick: () => togglePause(entry) }, paused ? "Resume" : "Pause");
  return make(
    "tr",
    {},
    make(
      "td",
      { title: `${exchange} in vhost ${vhost}` },
      ...(paused ? [make("span", { className: "pill warn" }, "paused"), " "] : []),
      name,
      make("span", { className: "faint" }, showVhost ? ` ${vhost}` : ""),
    ),
    make("td", { className: "number" }, format.number(pending)),
    make("td", { className: parked ? "number warn" : "number faint" }, format.number(parked)),
    make("td", { className: "number" }, pause),
  );
}

/** @param {Exchange} entry */
async function togglePause({ vhost, exchange, paused }) {
  try {
    await api.change(paused ? "resume" : "pause", { vhost, exchange });
    toast(`Release to ${exchange} is ${paused ? "resumed" : "paused"}.`);
  } catch (error) {
    toast(causeOf(error));
  }
  announceChange();
}
