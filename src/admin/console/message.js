// The view of one message, and what can be done to it.

/** @import { Message } from "./api.js" */
import * as api from "./api.js";
import * as format from "./format.js";
import { announceChange, byId, causeOf, confirm, dialog, make, setText, toast } from "./page.js";

/** @typedef {{label: string, path: string, done: string, className: string, warning?: [string, string]}} Action */

/** @type {Action[]} */
const FOR_PENDING = [
  {
    label: "Release now",
    path: "release",
    done: "Released.",
    className: "primary",
    warning: ["Release this message now?", "It is published at once, whatever its due time."],
  },
  {
    label: "Cancel message",
    path: "cancel",
    done: "Cancelled. It will never be delivered.",
    className: "bad",
    warning: ["Cancel this message?", "It is removed, and will never be delivered."],
  },
];

/** @type {Action[]} */
const FOR_PARKED = [
  { label: "Replay", path: "parked/replay", done: "Replayed.", className: "primary" },
  {
    label: "Drop message",
    path: "parked/drop",
    done: "Dropped.",
    className: "bad",
    warning: ["Drop this message?", "It is removed, and cannot be replayed."],
  },
];

/** @param {string} id */
export async function openMessage(id) {
  const message = await api.message(id).catch((error) => toast(causeOf(error)));
  if (!message) return;
  const { parked } = message;
  setText("message-state", parked ? "parked" : "pending", parked ? "pill warn" : "pill good");
  setText("message-error", "");
  byId("message-content").replaceChildren(...describe(message));
  const buttons = (parked ? FOR_PARKED : FOR_PENDING).map((action) =>
    make("button", { className: action.className, onclick: () => act(action, id) }, action.label),
  );
  byId("message-actions").replaceChildren(...buttons);
  dialog("message").showModal();
}

/**
 * @param {Action} action
 * @param {string} id
 */
async function act({ label, path, done, warning }, id) {
  if (warning && !(await confirm(...warning, label))) return;
  byId("message-actions").inert = true;
  try {
    const { count } = await api.change(path, { id });
    dialog("message").close();
    toast(count ? done : "Nothing was changed: the message has left meanwhile, or is damaged.");
  } catch (error) {
    setText("message-error", causeOf(error));
  }
  byId("message-actions").inert = false;
  announceChange();
}

/** @param {Message} message */
function describe(message) {
  const { parked, body } = message;
  const { headers = {}, ...properties } = message.properties;
  const own = {
    "Parked as": parked && `${parked.reason}: ${parked.detail}`,
    "Parked at": parked && format.moment(Date.parse(parked.at)),
    Due: format.moment(message.due_ms),
    "Virtual host": message.vhost,
    Exchange: message.exchange,
    "Routing key": format.text(message.routing_key),
    "From queue": message.queue,
    Key: format.text(message.key),
    "Holdover id": message.id,
  };
  const notes = [format.size(message.body_size)];
  if (typeof body !== "string") notes.push("binary, in hexadecimal");
  if (message.body_truncated) notes.push("only the start is shown");
  return [
    pairs(Object.entries(own).filter(([, value]) => value)),
    ...section("Properties", properties),
    ...section("Headers", headers),
    make("h3", {}, "Body ", make("span", { className: "faint" }, `· ${notes.join(", ")}`)),
    make("pre", {}, format.text(body)),
  ];
}

/**
 * @param {string} title
 * @param {Record<string, unknown>} values
 */
function section(title, values) {
  const entries = Object.entries(values);
  return entries.length ? [make("h3", {}, title), pairs(entries)] : [];
}

/** @param {[string, unknown][]} entries */
function pairs(entries) {
  const items = entries.flatMap(([name, value]) => [
    make("dt", {}, name),
    make("dd", {}, typeof value === "string" ? value : JSON.stringify(value)),
  ]);
  return make("dl", {}, ...items);
}
