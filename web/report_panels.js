// The loaders' card and the inspector, which show the server's report on the node's file.

import { app } from "../../scripts/app.js";
import { notice, summary } from "./card.js";
import { allNodes, effectiveValues, promptIds, savedWidgets } from "./graph.js";
import { inspector } from "./inspector.js";
import { after, Panel } from "./panel.js";
import { registerPanel } from "./panels.js";
import { fetchReport } from "./reports.js";

// A report depends on none of these, so it does not matter if another node computes them.
const IRRELEVANT = [
  ...["type", "list_layers", "lora_name"],
  ...["base_precision", "load_device", "attention_mode", "rms_norm_function"],
];
const RETRY_MS = 3000;

/** The report on the file that the node's first widget names. */
class ReportPanel extends Panel {
  viewState = {};

  constructor(node, width, draw) {
    super(node, width);
    this.draw = draw;
    for (const widget of savedWidgets(node)) after(widget, "callback", () => this.refreshSoon());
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
    const place = { workflow: app.rootGraph.id, ids: promptIds(this.node) };
    const answer = await fetchReport(this.node.type, values, place);
    if (request !== this.request) return;
    const { error } = answer;
    this.show(answer, () => (error ? [notice("error", error.cause, error.remedy)] : this.draw(answer, this.viewState)));
    if (error) this.retry(request);
  }

  /** A download may finish at any time, and picking the same file again is no event. */
  retry(request) {
    setTimeout(() => {
      if (request !== this.request || !allNodes().includes(this.node)) return;
      if (document.hidden || !this.content.offsetHeight) this.retry(request);
      else this.refresh(true);
    }, RETRY_MS);
  }
}

const LOADERS = ["Model", "WanVideoModel", "Checkpoint", "TextEncoder", "MusubiJit"].map((kind) => `QuantLoader${kind}`);

for (const type of LOADERS) registerPanel(type, (node) => new ReportPanel(node, 380, summary));
registerPanel("QuantLoaderInspect", (node) => new ReportPanel(node, 620, inspector));
