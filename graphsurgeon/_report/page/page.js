// Ties the tabs, the search, the mouse and the keyboard to the canvas and the panel.

const data = JSON.parse(byId("data").textContent);
const graphs = data.views.map((view) => new Graph(view, data.texts));
const canvas = new Canvas();
let graph, matches = [], matchAt = -1;

const linkedTo = (unit) => (unit?.links ?? []).map(([view, index]) => graphs[view].items[index]);

function select(unit) {
  graph.selected = unit;
  canvas.mark(unit, matches);
  showDetails(unit ?? graph.root, linkedTo(unit), (target) => {
    go(target);
    canvas.element.focus();
  });
}

function showGraph(next) {
  if (graph) graph.camera = canvas.camera;
  graph = next;
  graphs.forEach((each, i) => byId("tabs").children[i].setAttribute("aria-pressed", each === graph));
  byId("note").textContent = graph.note;
  byId("colour").replaceChildren(...[...graph.colourings, { title: "none" }].map(({ title }) => new Option(title)));
  byId("colour").selectedIndex = graph.colouring ? graph.colourings.indexOf(graph.colouring) : graph.colourings.length;
  canvas.draw(graph);
  if (graph.camera) canvas.camera = graph.camera;
  else canvas.fit(0.75);
  canvas.pan(0, 0);
  search();
  select(graph.selected);
}

// Shows a unit, in whichever tab and however deep it is.
function go(unit) {
  const isHidden = unit.graph.standIn(unit) !== unit;
  if (isHidden) unit.graph.open(unit.parent);
  if (unit.graph !== graph) {
    unit.graph.selected = unit;
    showGraph(unit.graph);
  } else if (isHidden) canvas.draw(graph);
  select(unit);
  canvas.bringIntoView(unit);
}

// The group stays where it is on the screen, and the rest moves around it.
function toggle(unit) {
  if (!unit?.parts) return;
  const before = canvas.anchorOf(unit);
  if (unit.isOpen) graph.close(unit);
  else graph.open(unit);
  canvas.draw(graph);
  const after = canvas.anchorOf(unit);
  canvas.pan(before.x - after.x, before.y - after.y);
  select(unit);
}

function search() {
  const query = byId("search").value;
  matches = graph.search(query);
  matchAt = -1;
  byId("count").textContent = query.trim() ? `${matches.length} match${matches.length === 1 ? "" : "es"}` : "";
  canvas.mark(graph.selected, matches);
}

function nextMatch(step) {
  if (!matches.length) return;
  matchAt = (Math.max(matchAt, step < 0 ? 0 : -1) + step + matches.length) % matches.length;
  byId("count").textContent = `${matchAt + 1} of ${matches.length}`;
  go(matches[matchAt]);
}

function move(step) {
  const { shown } = canvas.layout;
  go(shown[Math.min(Math.max(shown.indexOf(graph.selected) + step, 0), shown.length - 1)]);
}

const KEYS = {
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  Home: () => move(-Infinity),
  End: () => move(Infinity),
  ArrowRight: (unit) => (unit?.isOpen ? move(1) : toggle(unit)),
  ArrowLeft: (unit) => (unit?.isOpen ? toggle(unit) : unit?.parent.parent && go(unit.parent)),
  Enter: toggle,
  " ": toggle,
  Escape: () => select(undefined),
  "+": () => canvas.zoom(1.25),
  "=": () => canvas.zoom(1.25),
  "-": () => canvas.zoom(0.8),
  0: () => canvas.fit(),
  b: (unit) => linkedTo(unit).length && go(linkedTo(unit).at(-1)),
  c: copySite,
};
const PANS = { ArrowDown: [0, -80], ArrowUp: [0, 80], ArrowRight: [-80, 0], ArrowLeft: [80, 0] };

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target === byId("search")) {
    if (key === "Enter") nextMatch(event.shiftKey ? -1 : 1);
    else if (key === "Escape") canvas.element.focus();
    else return;
  } else if (key === "/") {
    byId("search").focus();
    byId("search").select();
  } else if (target !== canvas.element && target !== document.body) return;
  else if (event.shiftKey && key in PANS) canvas.pan(...PANS[key]);
  else if (key in KEYS) KEYS[key](graph.selected);
  else return;
  event.preventDefault();
});

let drag = null, wasDragged = false;
canvas.element.addEventListener("pointerdown", (event) => {
  drag = event.button === 0 ? event : null;
  wasDragged = false;
});
addEventListener("pointermove", (event) => {
  if (!drag || event.pointerId !== drag.pointerId) return;
  const dx = event.clientX - drag.clientX, dy = event.clientY - drag.clientY;
  if (!wasDragged && Math.hypot(dx, dy) < 4) return;
  wasDragged = true;
  drag = event;
  canvas.pan(dx, dy);
});
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (drag = null));

// A first click on a toggle has already done what a double click would.
let wasToggled = false;
canvas.element.addEventListener("click", (event) => {
  const unit = event.target.closest("[role=treeitem]")?.unit;
  if (wasDragged) return;
  if (event.detail > 1) return wasToggled || toggle(unit);
  wasToggled = event.target.classList.contains("toggle");
  return wasToggled ? toggle(unit) : select(unit);
});
canvas.element.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const { left, top } = canvas.element.getBoundingClientRect();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    canvas.zoom(Math.exp(-pixels / (event.ctrlKey ? 100 : 500)), event.clientX - left, event.clientY - top);
  },
  { passive: false },
);

byId("search").oninput = search;
byId("in").onclick = KEYS["+"];
byId("out").onclick = KEYS["-"];
byId("fit").onclick = KEYS[0];
byId("colour").onchange = () => {
  graph.colouring = graph.colourings[byId("colour").selectedIndex];
  canvas.paint();
};

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const followSystem = () => document.documentElement.classList.toggle("dark", prefersDark.matches);
prefersDark.onchange = followSystem;
followSystem();
byId("theme").onclick = () => document.documentElement.classList.toggle("dark");

byId("tabs").append(...graphs.map((each) => button(each.title, () => showGraph(each))));
showGraph(graphs[0]);
canvas.element.focus({ focusVisible: false });
