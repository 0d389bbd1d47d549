// Two renders' figures, and the difference of one frame: the worst, until another is picked in the plot.

import { api } from "../../../scripts/api.js";
import { el, line, notice } from "../dom.js";
import { registerPanel } from "../panel.js";
import { RunPanel, withoutResult } from "./run_panel.js";

const STEP_DB = 5;

/**
 * Columns that the pointer or the arrow keys pick from. `psnr` has null for an identical frame.
 * Returns the plot, and a function that marks a frame in it.
 */
function psnrPlot(psnr, onPick) {
  const finite = psnr.filter((value) => value !== null);
  const low = STEP_DB * (Math.ceil(Math.min(...finite) / STEP_DB) - 1);
  const high = STEP_DB * (Math.floor(Math.max(...finite) / STEP_DB) + 1);
  let marked = 0;

  const columns = psnr.map((value, frame) => {
    const bar = el(value === null ? "span.identical" : "span");
    bar.style.height = `${(100 * ((value ?? high) - low)) / (high - low)}%`;
    return el("div.column", { onpointerenter: () => onPick(frame), onpointerdown: () => onPick(frame) }, bar);
  });
  const onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step) return;
    event.stopPropagation();
    onPick(Math.min(Math.max(marked + step, 0), psnr.length - 1));
  };
  const axis = el("div.axis.dim", {}, el("span", {}, `${high} dB`), el("span", {}, `${low} dB`));
  const area = el("div.columns", { tabIndex: 0, ariaLabel: "PSNR by frame", onkeydown }, columns);

  function mark(frame) {
    columns[marked].classList.remove("ql-marked");
    columns[(marked = frame)].classList.add("ql-marked");
  }
  return [el("div.plot", {}, axis, area), mark];
}

function comparison({ summary: [mean, ...rest], psnr, pictures, amplify, latents }) {
  const figures = [line(mean, "b.title"), ...rest.map((text) => line(text))];
  if (latents) figures.push(line("These are latents, so the figures do not compare with those of pictures.", "div.dim"));
  const finite = psnr.filter((value) => value !== null);
  if (!finite.length) return figures;

  const picture = el(latents ? "img.difference.coarse" : "img.difference", { alt: "The difference", draggable: false });
  const caption = el("div.dim");
  const [plot, mark] = psnrPlot(psnr, showFrame);
  function showFrame(frame) {
    picture.src = api.apiURL(`/view?${new URLSearchParams(pictures[frame])}`);
    const value = psnr[frame] === null ? "identical" : `${psnr[frame].toFixed(2)} dB`;
    caption.textContent = `Frame ${frame}: ${value}. The difference is brightened ${amplify} times.`;
    mark(frame);
  }
  showFrame(psnr.indexOf(Math.min(...finite)));
  return [...figures, picture, caption, psnr.length > 1 && plot];
}

class ComparePanel extends RunPanel {
  async facts() {
    return { links: this.wiring() };
  }

  draw({ run, isOutdated }) {
    const isLinked = ["reference", "images"].every((name) => this.node.isInputConnected(this.node.findInputSlot(name)));
    if (!isLinked) return [line("Link two renders, as frames or as latents.", "div.dim")];
    if (!run) return [line("The result will show here after a run.", "div.dim")];
    const shown = run.state === "finished" ? comparison(run.output.panel[0]) : [withoutResult(run)];
    if (run.state === "running" || !isOutdated) return shown;
    const what = run.files_changed ? "A model's file has" : "The workflow has";
    const mark = notice("warning", `Out of date. ${what} changed since this run.`, "Run again.");
    return [mark, el("div.outdated", {}, shown)];
  }
}

registerPanel("QuantLoaderCompare", (node) => new ComparePanel(node));
