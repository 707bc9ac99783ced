export const getElement = (id) => document.getElementById(id);
export const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
export const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** Show `text` as a sentence in `container`, or hide `container` if `text` is empty. */
export function showMessage(container, text) {
  const sentence = text ? text[0].toUpperCase() + text.slice(1).replace(/([^.?…])$/, "$1.") : "";
  const parts = sentence.split("`"); // Every second part is a command.
  const nodes = parts.map((part, index) => (index % 2 ? createElement("code", { textContent: part }) : part));
  container.replaceChildren(...nodes);
  if (container.tagName !== "OUTPUT") container.hidden = !text; // A hidden live region is not announced.
}

/** Append `text` to the live region that screen readers announce. Return its element. */
export function announce(text) {
  return getElement("announcements").appendChild(createElement("p", { textContent: text }));
}
