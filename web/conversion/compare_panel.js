// Two renders' figures, and the difference of one frame: the worst, until another is picked in the plot.

import { api } from "../../../scripts/api.js";
import { el } from "../dom.js";
import { registerPanel } from "../panels.js";
import { psnrPlot } from "./psnr_plot.js";
import { line, RunPanel, withoutResult } from "./run_panel.js";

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
  draw({ run, isOutdated }) {
    const isLinked = ["reference", "images"].every((name) => this.node.isInputConnected(this.node.findInputSlot(name)));
    if (!isLinked) return [line("Link two renders, as frames or as latents.", "div.dim")];
    if (!run) return [line("The result will show here after a run.", "div.dim")];
    if (run.state !== "finished") return [withoutResult(run)];
    return [isOutdated && line("From before amplify was changed.", "div.dim"), comparison(run.output.panel[0])];
  }

  async facts() {
    return { links: this.wiring() }; // So that a change of links draws it again.
  }
}

registerPanel("QuantLoaderCompare", (node) => new ComparePanel(node));
