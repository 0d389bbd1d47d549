import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { el } from "./dom.js";
import { MAKE_ROOM, makeRoom, needsRoom } from "./overlaps.js";
import { addPanel, refreshPanels } from "./panel.js";
import { afterUnloading } from "./requests.js";
import { canSwap, swap, swappableNodes } from "./swap.js";

const SWAP_ALL = {
  id: "quantloader.ReplaceAllLoaders",
  label: "Replace all loaders with FP8/NVFP4 loaders",
  function: () => swap(swappableNodes()),
};
const SETTLE_MS = 100;

const roomItems = () => (needsRoom() ? [{ content: MAKE_ROOM, callback: makeRoom }] : []);

/** Runs `action` once for a burst of events, as when many prompts are queued. */
function debounced(action) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, SETTLE_MS);
  };
}

const refreshAll = debounced(() => refreshPanels(true));
const refreshChanged = debounced(() => refreshPanels(false));

/** A prompt that ComfyUI refuses, as it does when a file is gone, has no event. */
function afterQueueing(action) {
  const queuePrompt = app.queuePrompt;
  app.queuePrompt = function (...values) {
    // An `await` here would name this pack in the stack of every error.
    return Promise.resolve(queuePrompt.apply(this, values)).finally(action);
  };
}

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
    api.addEventListener("graphChanged", refreshChanged);
    window.addEventListener("keyup", refreshChanged, true); // In Nodes 2.0, Ctrl+B may give no graphChanged.
    api.addEventListener("status", refreshAll); // A prompt has started, or has reached the history.
    app.canvas.canvas.addEventListener("litegraph:set-graph", refreshAll); // Another tab or a subgraph was opened.
    window.addEventListener("focus", refreshAll); // A file may have been replaced in another program.
    afterQueueing(refreshAll);
    afterUnloading(refreshAll);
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
