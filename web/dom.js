// Everything that the panels show is built here, from text nodes: nothing from a file is ever parsed as HTML.

/** `tag` may carry classes, as in "div.row.dim". Children that are false, null or "" are left out. */
export function el(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes.map((each) => `ql-${each}`));
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** An element that the style sheet colours by format. */
export function coloured(tag, format, properties = {}) {
  const element = el(`${tag}.format`, properties);
  element.dataset.format = format;
  return element;
}

/** Lines break inside a word only if it is too long for one, as a file's name may be, and then after a separator. */
function prose(text) {
  const breakable = (word) => word.split(/(?<=[_./\\-])/).flatMap((part) => [part, el("wbr")]);
  return text.split(/(\S{24,})/).flatMap((part, index) => (index % 2 ? breakable(part) : part));
}

export const line = (text, tag = "div") => el(tag, {}, prose(text));

export const button = (label, title, onclick) => el("button.button", { type: "button", title, onclick }, label);

/** A coloured box. `kind` is "error", "warning" or "waiting". */
export const notice = (kind, message, remedy) =>
  el(`div.notice.${kind}`, {}, prose(message), remedy && line(remedy, "span.remedy"));

export const errorNotice = ({ cause, remedy }) => notice("error", cause, remedy);

export function sizeText(bytes) {
  for (const [unit, size] of [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]]) {
    if (bytes >= size) return `${(bytes / size).toFixed(1)} ${unit}`;
  }
  return `${bytes} B`;
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
