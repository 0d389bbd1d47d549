"""ComfyUI's real front end in Chromium, on a test server."""

import contextlib
import os
import shutil
import urllib.request

import pytest

from .server import PromptFailed

MARKUP = '<img src="x" onerror="parsed = true">'  # For names in files, which must show as text.
RENDERERS = ["classic", pytest.param("vue", marks=pytest.mark.release)]

_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),  # It reaches nothing else.
)
_PATIENCE_MS = 60_000
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Notification.ShowVersionUpdates": False,
    "Comfy.Workflow.Persist": False,
    "Comfy.EnableTooltips": False,
    "Comfy.Graph.CanvasInfo": False,
    "LiteGraph.Canvas.MaximumFps": 10,  # Drawing in software is most of what these tests cost.
    "Comfy.Locale": "en",
    "Comfy.RightSidePanel.IsOpen": False,
}
_CLEAR_TOASTS = "const { toast } = app.extensionManager; (toast.dismissAll ?? toast.removeAll)();"
_EMPTY = {"nodes": [], "links": [], "version": 0.4, "extra": {"ds": {"scale": 1, "offset": [0, 0]}}}


@contextlib.contextmanager
def chromium():
    api = pytest.importorskip("playwright.sync_api", reason="no Playwright: install the browser extra")
    names = (os.environ.get("CHROMIUM_PATH"), "chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, (name and shutil.which(name) for name in names)), None)
    if program is None:
        pytest.skip("no Chromium: put it on PATH, or set CHROMIUM_PATH")
    api.expect.set_options(timeout=_PATIENCE_MS)
    with (
        api.sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser,
    ):
        yield browser


def served_text(server, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url + path, timeout=120) as response:
        return response.read().decode()


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


class Editor:
    """Nodes are named by their ids, as strings. Mouse and keyboard are used wherever a user's step is the point."""

    def __init__(self, browser, server, renderer="classic", theme="dark", **context_options):
        self.server, self.vue = server, renderer == "vue"
        looks = {"Comfy.VueNodes.Enabled": self.vue, "Comfy.ColorPalette": theme}
        server.request("/settings", _SETTINGS | looks)
        defaults = {"viewport": {"width": 1400, "height": 1000}, "reduced_motion": "reduce"}
        self.context = browser.new_context(**defaults | context_options)
        self.context.set_default_timeout(_PATIENCE_MS)
        self.page = self.context.new_page()
        self.errors = []
        self.page.on("pageerror", lambda error: self._note(error.stack or ""))
        self.page.on("console", lambda message: message.type == "error" and self._note(message.text))
        self.open()

    def _note(self, text):
        if "quantloader" in text:
            self.errors.append(text)

    def open(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow && window.LiteGraph")
        self.page.wait_for_function("!app.extensionManager.spinner")

    def close(self):
        self.context.close()

    def js(self, body, **values):
        """Runs the body of an async function, which sees `values` and `node(id)`."""
        prelude = "const node = (id) => app.canvas.graph.getNodeById(id);"
        return self.page.evaluate(f"async ({{{', '.join(values)}}}) => {{ {prelude} {body} }}", values)

    def load(self, workflow=_EMPTY):
        self.js(f"{_CLEAR_TOASTS} await app.loadGraphData(workflow)", workflow=workflow)

    def refresh_lists(self):
        self.js(f"await app.refreshComboInNodes(); {_CLEAR_TOASTS}")

    def add(self, kind, position=(150, 200), **values):
        return self.js(
            """const added = LiteGraph.createNode(kind);
            added.pos = position;
            app.canvas.graph.add(added);
            for (const widget of added.widgets ?? []) if (widget.name in values) widget.value = values[widget.name];
            return String(added.id);""",
            kind=kind,
            position=list(position),
            values=values,
        )

    def connect(self, origin, slot, target, name):
        body = "return !!node(origin).connect(slot, node(target), node(target).findInputSlot(name))"
        assert self.js(body, origin=origin, slot=slot, target=target, name=name)

    def add_sampler(self, model):
        """Two steps of the stock sampler on the first output of `model`."""
        inputs = self.add("ProbeInputs", (600, 650), text=4096, pooled=0, latent="1,16,2,8,8")
        sampler = self.add("KSampler", (950, 200), steps=2, cfg=1, seed=1, control_after_generate="fixed")
        self.connect(model, 0, sampler, "model")
        for slot, name in ((0, "positive"), (0, "negative"), (1, "latent_image")):
            self.connect(inputs, slot, sampler, name)
        self.connect(sampler, 0, self.add("ProbeResult", (950, 750)), "latent")
        return sampler

    def set(self, id, name, value):
        body = """const widget = node(id).widgets.find((each) => each.name === name);
            widget.value = value;
            widget.callback?.(value);"""
        self.js(body, id=id, name=name, value=value)

    def notice_changes(self):
        """What the front end does after each click or key."""
        self.js("app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState()")

    def toggle_bypass(self, id):
        if not self.js("return id in app.canvas.selected_nodes", id=id):  # A second click would edit its title.
            self.page.mouse.click(*self._point(id, -15))
        self.page.keyboard.press("Control+b")

    @contextlib.contextmanager
    def in_another_tab(self):
        self.notice_changes()
        self.command("Comfy.NewBlankWorkflow")
        expect(self.panel).to_have_count(0)
        yield
        self.page.wait_for_timeout(1000)  # For the events of what happened meanwhile.
        self.command("Workspace.PreviousOpenedWorkflow")

    def save_as(self, name):
        self.js("app.extensionManager.command.execute('Comfy.SaveWorkflowAs')")
        self.page.get_by_role("dialog").locator("input").fill(name)
        self.page.keyboard.press("Enter")
        is_saved = """(name) => {
            const { filename, isPersisted, isModified } = app.extensionManager.workflow.activeWorkflow;
            return filename === name && isPersisted && !isModified;
        }"""
        self.page.wait_for_function(is_saved, arg=name)

    def reopen(self, name):
        """Closes the saved workflow's tab, and opens it from the sidebar."""
        self.command("Workspace.CloseWorkflow")
        self.command("Workspace.ToggleSidebarTab.workflows")
        self.page.locator(".comfyui-workflows-browse").get_by_text(name).click()
        self.page.wait_for_function(
            "(name) => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name
        )
        self.command("Workspace.ToggleSidebarTab.workflows")

    def fail(self, match):
        with pytest.raises(PromptFailed, match=match):
            self.queue()
        self.page.keyboard.press("Escape")

    def into_subgraph(self, ids, promote):
        """Packs nodes into a subgraph, shows one widget of each node in `promote` on it, and returns its id."""
        body = """const { subgraph, node: host } = app.canvas.graph.convertToSubgraph(new Set(ids.map(node)));
            for (const [id, name] of Object.entries(promote)) {
                const inner = subgraph.getNodeById(id);
                const slot = inner.inputs.find((input) => input.name === name);
                if (slot.link == null) subgraph.addInput(name, slot.type).connect(slot, inner);
            }
            return String(host.id);"""
        return self.js(body, ids=ids, promote=promote)

    def _point(self, id, down):
        """The place on the screen that is a third across a node and `down` below its title bar."""
        body = """app.canvas.draw(true, true);
            await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
            const { pos, size } = node(id);
            return app.canvasPosToClientPos([pos[0] + size[0] / 3, pos[1] + down]);"""
        return self.js(body, id=id, down=down)

    def pick(self, id, name, value):
        """Chooses from a widget's drop-down list with the mouse."""
        if self.vue:
            row = self.page.locator(f'[data-node-id="{id}"] .lg-node-widget').filter(has_text=name).first
            now = self.js("return node(id).widgets.find((w) => w.name === name).value", id=id, name=name)
            row.get_by_text(now, exact=True).click()
            self.page.get_by_text(value, exact=True).last.click()
        else:
            self._point(id, 0)
            top = self.js("return node(id).widgets.find((w) => w.name === name).y", id=id, name=name)
            self.page.mouse.click(*self._point(id, top + 10))
            self.page.locator(".litemenu-entry").get_by_text(value, exact=True).click()

    def choose_in_menu(self, id, entry):
        self.page.mouse.click(*self._point(id, -15), button="right")
        self.page.get_by_text(entry, exact=True).click()

    def command(self, name):
        self.js("await app.extensionManager.command.execute(name)", name=name)

    def saved(self):
        return self.js("return JSON.parse(JSON.stringify(app.rootGraph.serialize()))")

    def prompt(self):
        return self.js("return (await app.graphToPrompt()).output")

    def start(self):
        """Presses Run, and returns the prompt's id."""
        with self.page.expect_response(lambda response: response.url.endswith("/prompt")) as answer:
            self.command("Comfy.QueuePrompt")
        assert answer.value.ok, answer.value.text()
        return answer.value.json()["prompt_id"]

    def queue(self):
        return self.server.finish(self.start())

    def overlaps(self):
        """The pairs of nodes in the open graph that cover each other, as they are drawn."""
        body = """await new Promise((done) => setTimeout(() => requestAnimationFrame(done), 300));
            function box({ id, pos: [x, y], size, flags }) {
                if (vue) return document.querySelector(`.lg-node[data-node-id="${id}"]`).getBoundingClientRect();
                return { left: x, right: x + size[0], top: y - 30, bottom: flags.collapsed ? y : y + size[1] };
            }
            const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
            const { nodes } = app.canvas.graph;
            const pairs = nodes.flatMap((one, at) => nodes.slice(at + 1).map((other) => [one, other]));
            return pairs.filter((pair) => meet(...pair.map(box))).map(([one, other]) => `${one.id} ${other.id}`);"""
        return set(self.js(body, vue=self.vue))

    @property
    def panel(self):
        return self.page.locator(".ql-panel:visible")

    def expect_message(self, text):
        expect(self.page.get_by_text(text).first).to_be_visible()
