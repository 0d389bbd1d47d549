// A list of the calibrations in the output folder. The widget stays a text box, so that a link can feed it.

import { app } from "../../../scripts/app.js";
import { counted, el } from "../dom.js";
import { ask, button, line } from "./run_panel.js";

export const calibrationLabel = ({ name, runs }) => [
  line(name, "span.grow"),
  el("b.count", {}, counted(runs, "run")),
];

function pick(panel, widgetName, value) {
  const widget = panel.node.widgets.find((each) => each.name === widgetName);
  app.canvas.emitBeforeChange();
  widget.value = value;
  widget.callback?.(value);
  app.canvas.emitAfterChange();
  panel.view({ list: null });
}

/** A button, and the list while that is open. `none` labels an entry that empties the widget. */
export function calibrationList(panel, widgetName, none) {
  const { list } = panel.viewState;
  const toggle = async () => panel.view({ list: list ? null : await ask("calibrations", {}) });
  const opener = button(list ? "Close the list" : "Pick a calibration…", "Those in the output folder.", toggle);
  if (!list) return [opener];
  if (!list.files?.length) return [opener, el("div.dim", {}, list.error ?? "None has been recorded yet.")];
  const entry = (value, label) =>
    el("button.row.choice", { type: "button", onclick: () => pick(panel, widgetName, value) }, label);
  const entries = list.files.map((file) => entry(file.name, calibrationLabel(file)));
  return [opener, el("div.text.choices", {}, entries, none && entry("", none))];
}
