"""An attribution graph's page.

A graph of 1,000 features on 12 tokens in pythia-70m, which is validated and with top
examples, in headless Chromium without a GPU at 1280 x 720. Opening is the median of five loads in
new tabs, from the start of navigation to the first frame with the graph. A click is timed from its
event to the next frame, on each of 30 nodes, and the slowest counts: as the page opens, and with
the slider at its end, where every node is drawn. The slider's time is that of its slowest step.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import hookline as hl
from benchmarks import graphs
from benchmarks.harness import Figure, activations

# A timer that is set in an animation frame runs once that frame has been painted.
WATCH = """
const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
globalThis.opened = new Promise((done) => {
  const note = () => done(performance.now());
  const check = () => document.querySelector(".node") && painted().then(note);
  new MutationObserver((_, observer) => check() && observer.disconnect())
    .observe(document, { childList: true, subtree: true });
});
for (const kind of ["click", "input"]) {
  const time = ({ timeStamp }) => painted().then(() => performance.now() - timeStamp);
  addEventListener(kind, (event) => (globalThis.answered = time(event)), true);
}
"""


def measure(path: Path, loads: int = 5, clicks: int = 30) -> list[Figure]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        opening = []
        for _ in range(loads):
            for earlier in browser.contexts:
                earlier.close()
            page = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True)
            page.add_init_script(WATCH)
            page.wait_for_timeout(2000)  # The browser's own start is not the page's.
            page.goto(path.as_uri())
            opening.append(page.evaluate("opened") / 1000)

        def slowest_click() -> float:
            nodes, times = page.locator(".node").all(), []
            for node in nodes[:: max(len(nodes) // clicks, 1)][:clicks]:
                node.click()
                times.append(page.evaluate("answered"))
            return max(times)

        at_first, steps = slowest_click(), []
        while page.input_value("#keep") != page.get_attribute("#keep", "max"):
            page.locator("#keep").press("ArrowRight")
            steps.append(page.evaluate("answered"))
        return [
            Figure("Opening", statistics.median(opening), "s", at_most=2),
            Figure("A click", at_first, "ms", at_most=100),
            Figure("A click, with every node drawn", slowest_click(), "ms", at_most=100),
            Figure("A step of the slider", max(steps), "ms"),
            Figure("The file", path.stat().st_size / 1e6, "MB"),
        ]


def run() -> list[Figure]:
    coders, store = graphs.transcoders(), activations(graphs.MODEL, "mlps")
    graph = hl.trace(graphs.MODEL, coders, graphs.PROMPT, max_features=graphs.FEATURES, store=store)
    graph.validate()
    with tempfile.TemporaryDirectory() as folder:
        return measure(graph.save(Path(folder) / "graph.html"))
