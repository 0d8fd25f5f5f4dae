// Building blocks of the page. Strings only ever become text nodes.

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id Of an input or a select. */
export const field = (id) => /** @type {HTMLInputElement} */ (byId(id));

/** @param {string} id */
export const dialog = (id) => /** @type {HTMLDialogElement} */ (byId(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * @param {string} id
 * @param {string} text
 * @param {string} [className]
 */
export function setText(id, text, className) {
  const element = byId(id);
  if (element.textContent !== text) element.textContent = text;
  if (className !== undefined) element.className = className;
}

/** @type {Map<string, string>} */
const drawn = new Map();

/**
 * Fills an element anew only if its data has changed, so that a refresh takes no focus or selection away.
 * @param {string} id
 * @param {unknown} data
 * @param {() => Node[]} build
 */
export function draw(id, data, build) {
  const signature = JSON.stringify(data);
  if (drawn.get(id) === signature) return;
  drawn.set(id, signature);
  byId(id).replaceChildren(...build());
}

/**
 * A row of buttons of which one is pressed.
 * @param {string} id
 * @param {string[]} labels
 * @param {string} chosen
 * @param {(label: string) => void} choose
 */
export function choices(id, labels, chosen, choose) {
  draw(id, labels, () => labels.map((label) => make("button", { onclick: () => choose(label) }, label)));
  for (const button of byId(id).children) button.ariaPressed = String(button.textContent === chosen);
}

/**
 * @param {string} question
 * @param {string} consequence
 * @param {string} action
 * @returns {Promise<boolean>}
 */
export function confirm(question, consequence, action) {
  setText("confirm-question", question);
  setText("confirm-consequence", consequence);
  setText("confirm-yes", action);
  const box = dialog("confirm");
  box.returnValue = "";
  box.showModal();
  return new Promise((resolve) => (box.onclose = () => resolve(box.returnValue === "yes")));
}

let toastTimer = 0;

/** @param {string} text */
export function toast(text) {
  setText("toast", text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setText("toast", ""), 6000);
}

/** @param {unknown} error */
export const causeOf = (error) => (error instanceof Error ? error.message : String(error));

/** Has every part of the page load its data again. */
export const announceChange = () => document.dispatchEvent(new Event("changed"));
