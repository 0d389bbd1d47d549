// What Convert and Compare show after a run.

import { app } from "../../scripts/app.js";
import { el } from "./dom.js";
import { after, Panel } from "./panel.js";
import { registerPanel } from "./panels.js";

/** The text that the node sent when it last ran. */
class TextPanel extends Panel {
  constructor(node, width) {
    super(node, width);
    after(node, "onExecuted", (output) => {
      this.text = output?.text;
      this.refresh(false);
    });
  }

  update() {
    const { graph, id } = this.node;
    // A node is made anew after an undo or a change of tab, but ComfyUI keeps its outputs.
    const text = this.text ?? app.nodeOutputs[graph === app.rootGraph ? id : `${graph.id}:${id}`]?.text;
    if (text) this.show(text, () => text.map((each) => el("div.text", {}, each)));
    else this.say("The result will show here after a run.");
  }
}

for (const type of ["QuantLoaderConvert", "QuantLoaderCompare"]) registerPanel(type, (node) => new TextPanel(node, 380));
