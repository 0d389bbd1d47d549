import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { el } from "./dom.js";
import { addPanel, refreshPanels } from "./panels.js";
import { MAKE_ROOM, makeRoom, needsRoom } from "./overlaps.js";
import { afterUnloading } from "./reports.js";
import { canSwap, swap, swappableNodes } from "./swap.js";

const SWAP_ALL = {
  id: "quantloader.ReplaceAllLoaders",
  label: "Replace all loaders with FP8/NVFP4 loaders",
  function: () => swap(swappableNodes()),
};
// LoRAs reach a model when a sampler runs, long after its loader has finished.
const REPORTS_CHANGE_ON = ["execution_success", "execution_error", "execution_interrupted", "reconnected"];

const roomItems = () => (needsRoom() ? [{ content: MAKE_ROOM, callback: makeRoom }] : []);

let updateNotice; // The server offers this one node in place of ours when ComfyUI is too old for them.

app.registerExtension({
  name: "quantloader",
  commands: [SWAP_ALL],
  menuCommands: [{ path: ["Edit"], commands: [SWAP_ALL.id] }],

  beforeRegisterNodeDef(_, definition) {
    if (definition.name === "QuantLoaderNeedsUpdate") updateNotice = definition.description;
  },

  setup() {
    if (updateNotice) return app.ui.dialog.show(updateNotice);
    document.head.append(el("link", { rel: "stylesheet", href: new URL("quantloader.css", import.meta.url) }));
    api.addEventListener("graphChanged", () => refreshPanels(false));
    app.canvas.canvas.addEventListener("litegraph:set-graph", () => refreshPanels(false)); // A subgraph was opened.
    for (const event of REPORTS_CHANGE_ON) api.addEventListener(event, () => refreshPanels(true));
    afterUnloading(() => refreshPanels(true));
  },

  /** ComfyUI shrinks a template until all of it is in view. Ours name a first view in which they can be read. */
  afterConfigureGraph() {
    const { extra } = app.rootGraph;
    if (!extra?.quantloader_view) return;
    const { scale, offset } = extra.quantloader_view;
    delete extra.quantloader_view;
    Object.assign(app.canvas.ds, { scale, offset: [...offset] });
    app.canvas.setDirty(true, true);
  },

  nodeCreated: addPanel,

  refreshComboInNodes() {
    if (!updateNotice) refreshPanels(true);
  },

  onNodeOutputsUpdated() {
    if (!updateNotice) setTimeout(() => refreshPanels(false));
  },

  getNodeMenuItems(node) {
    if (updateNotice) return [];
    if (!canSwap(node)) return roomItems();
    return [{ content: "Replace with FP8/NVFP4 loader", callback: () => void swap([node]) }, ...roomItems()];
  },

  getCanvasMenuItems() {
    if (updateNotice) return [];
    if (!swappableNodes().length) return roomItems();
    return [{ content: SWAP_ALL.label, callback: () => void SWAP_ALL.function() }, ...roomItems()];
  },
});
