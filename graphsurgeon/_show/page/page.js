// Ties the tabs, the search, the mouse and the keyboard to the canvas and the panel.

const data = JSON.parse(byId("data").textContent);
const graphs = data.views.map((view) => new Graph(view, data.texts));
const canvas = new Canvas();
let graph, matches = [], matchAt = -1;

const linkedTo = (unit) => (unit?.links ?? []).map(([view, index]) => graphs[view].items[index]);

function follow(target) {
  go(target);
  canvas.element.focus();
}

function select(unit) {
  graph.selected = unit;
  canvas.mark(unit, matches);
  showDetails(unit ?? graph.root, linkedTo(unit), follow);
}

function showGraph(next) {
  if (graph) graph.view = { camera: canvas.camera, width: canvas.width };
  graph = next;
  document.title = [data.name, graph.title].filter(Boolean).join(" \u00b7 ");
  graphs.forEach((each, i) => byId("tabs").children[i].setAttribute("aria-pressed", each === graph));
  byId("note").textContent = graph.note;
  byId("colour").replaceChildren(...[...graph.colourings, { title: "None" }].map(({ title }) => new Option(title)));
  byId("colour").selectedIndex = graph.colouring ? graph.colourings.indexOf(graph.colouring) : graph.colourings.length;
  showAnswer(graph, follow);
  showWords(graph, data.words);
  canvas.draw(graph);
  Object.assign(canvas, graph.view ?? { camera: { x: 0, y: 0, scale: 1 }, width: 0 });
  select(graph.selected);
  canvas.resized();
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
  canvas.focusOn(unit);
}

// The unit stays where it is on the screen, and the rest moves around it.
function redraw(unit) {
  const before = canvas.anchorOf(unit);
  canvas.draw(graph);
  const after = canvas.anchorOf(unit);
  canvas.pan(before.x - after.x, before.y - after.y);
}

function toggle(unit) {
  if (!unit?.parts) return;
  if (unit.isOpen) graph.close(unit);
  else graph.open(unit);
  redraw(unit);
  select(unit);
  canvas.bringIntoView(unit);
}

// Other tabs count where they alone have the exact name, as for a weight, or where this one has nothing.
function search() {
  const query = byId("search").value, own = graph.search(query);
  const others = own[0].length ? [] : graphs.filter((each) => each !== graph).map((each) => each.search(query));
  matches = [...others.flatMap(([exact]) => exact), ...own.flat()];
  if (!matches.length) matches = others.flat(2);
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
  const unit = shown[Math.min(Math.max(shown.indexOf(graph.selected) + step, 0), shown.length - 1)];
  select(unit);
  canvas.bringIntoView(unit);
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
  b: (unit) => linkedTo(unit).length && go(linkedTo(unit)[0]),
  c: copySite,
};
// The keys that a focused control needs for itself.
const OWN_KEYS = { button: /^(Enter| )$/, summary: /^(Enter| )$/, select: /^(Enter| |Arrow.*|Home|End)$/ };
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
  } else if (OWN_KEYS[target.localName]?.test(key)) return;
  else if (event.shiftKey && key in PANS) canvas.pan(...PANS[key]);
  else if (key in KEYS) KEYS[key](graph.selected);
  else return;
  event.preventDefault();
});

// A click must not leave the keys with the button that it pressed.
document.addEventListener("click", (event) => {
  if (event.detail && event.target.closest("button, summary")) canvas.element.focus({ focusVisible: false });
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
  const unit = event.target.closest("[role=treeitem], .heading")?.unit;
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
  redraw(graph.selected ?? canvas.layout.shown[0]);
  select(graph.selected);
};

byId("tabs").append(...graphs.map((each) => button(each.title, () => (showGraph(each), search()))));
showGraph(graphs[0]);
new ResizeObserver(() => canvas.resized()).observe(byId("stage"));
if (self === top) canvas.element.focus({ focusVisible: false }); // In a notebook, the keys stay with the cell.
