// The loaders' panel and the inspector, which show the server's report on the node's file.

import { errorNotice } from "./dom.js";
import { effectiveValues, placeOf, savedWidgets } from "./graph.js";
import { inspector } from "./inspector.js";
import { Panel, registerPanel } from "./panel.js";
import { ask } from "./requests.js";
import { summary } from "./summary.js";

// A report depends on none of these, so it does not matter if another node computes them.
const IRRELEVANT = [
  ...["type", "list_layers", "lora_name"],
  ...["base_precision", "load_device", "attention_mode", "rms_norm_function"],
];
const RETRY_MS = 3000;

/** A report has ComfyUI's label for a format, and a `title` where the `quantize` widget calls it otherwise. */
function useWidgetsNames({ groups, layers }) {
  for (const each of [...groups, ...layers]) each.format = each.title || each.format;
}

/** The report on the file that the node's first widget names. */
class ReportPanel extends Panel {
  viewState = {};

  constructor(node, width, draw) {
    super(node, width);
    this.draw = draw;
  }

  async update(force) {
    const values = effectiveValues(this.node);
    const key = JSON.stringify(Object.entries(values));
    const changed = key !== this.key;
    if (!changed && !force) return;
    this.key = key;
    const request = (this.request = Symbol());

    const [file] = savedWidgets(this.node);
    if (!file.options.values?.length && !values[file.name]) return this.say("There is no model in this folder yet.");
    const computed = Object.keys(values).find((name) => values[name] === undefined && !IRRELEVANT.includes(name));
    if (computed) return this.say(`There is no preview, because ${computed} is set through a link.`);

    if (!this.content.firstChild) this.say("Reading the file…");
    else if (changed) this.content.ariaBusy = "true";
    const answer = await ask("report", { node: this.node.type, inputs: values, place: placeOf(this.node) });
    if (request !== this.request) return;
    const { error, report } = answer;
    if (report) useWidgetsNames(report);
    this.show(answer, () => (error ? [errorNotice(error)] : this.draw(answer, this.viewState)));
    if (error) this.retry(request);
  }

  /** A download may finish at any time, and picking the same file again is no event. */
  retry(request) {
    setTimeout(() => {
      if (request !== this.request || !this.isInOpenWorkflow) return;
      if (document.hidden || !this.content.offsetHeight) this.retry(request);
      else this.refresh(true);
    }, RETRY_MS);
  }
}

const LOADERS = ["Model", "WanVideoModel", "Checkpoint", "TextEncoder", "MusubiJit"].map((kind) => `QuantLoader${kind}`);

for (const type of LOADERS) registerPanel(type, (node) => new ReportPanel(node, 380, summary));
registerPanel("QuantLoaderInspect", (node) => new ReportPanel(node, 620, inspector));
