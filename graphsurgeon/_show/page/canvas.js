// Draws a graph, and moves the camera over it. The user's text only ever becomes text nodes.

const LEGIBLE = 0.92; // The least scale at which the page shows something by itself.
const ruler = document.createElement("canvas").getContext("2d");
function widthOf(text, font) {
  ruler.font = `${font} system-ui, sans-serif`;
  return ruler.measureText(text).width;
}
const clipped = (text, length) => (text.length > length ? `${text.slice(0, Math.max(length - 1, 1))}\u2026` : text);

// A path from the enclosing module on.
function shortPath(unit) {
  let around = unit.parent;
  while (around && !around.path) around = around.parent;
  if (!around) return unit.path;
  if (unit.path === around.path) return "";
  return unit.path.startsWith(`${around.path}.`) ? unit.path.slice(around.path.length + 1) : unit.path;
}

// A node's lines, each with its class.
function linesOf(unit) {
  const size = unit.parts ? `${unit.items.length} nodes` : unit.shape, { colouring } = unit.graph;
  const path = shortPath(unit), rest = [path !== unit.title && path, unit.steps, size, unit.status];
  const lines = [
    [clipped(unit.title, 40), ""],
    [clipped(rest.filter(Boolean).join(" \u00b7 "), 60), "small"],
    [colouring?.of ? colouring.label(unit) : "", "small number"],
    [unit.flag && (unit.parts ? `holds ${unit.flag}` : unit.flag), "small flag"],
  ];
  return lines.filter(([text]) => text);
}

function sizeOf(unit) {
  const widths = linesOf(unit).map(([text, kind]) => widthOf(text, kind === "small" ? "12px" : "600 13px"));
  return { width: Math.max(0, ...widths) + (unit.parts ? 56 : 22), height: 10 + 15 * widths.length };
}

// The left end and the width of the first stretch along a box's top that is wide enough and that no edge crosses.
function gapFor(wanted, { x, y, width, height }, edges) {
  const left = x - width / 2, top = y - height / 2, taken = [[left + width - 4, Infinity]];
  for (const { points } of edges) {
    for (let i = 1; i < points.length; i++) {
      const a = points[i - 1], b = points[i];
      if (b.y < top - 9 || a.y > top + 9) continue;
      const at = (level) => a.x + (b.x - a.x) * Math.min(Math.max((level - a.y) / (b.y - a.y || 1), 0), 1);
      taken.push([Math.min(at(top - 9), at(top + 9)) - 6, Math.max(at(top - 9), at(top + 9)) + 6]);
    }
  }
  let start = left + 4, best = [start, 0];
  for (const [from, to] of taken.sort((a, b) => a[0] - b[0])) {
    if (best[1] < wanted && from - start > best[1]) best = [start, from - start];
    start = Math.max(start, to);
  }
  return best;
}

// A smooth line through dagre's points.
function curve(points) {
  let path = `M${points[0].x} ${points[0].y}`;
  for (let i = 1; i < points.length - 1; i++) {
    const here = points[i], next = points[i + 1], share = i === points.length - 2 ? 1 : 0.5;
    path += `Q${here.x} ${here.y} ${here.x + (next.x - here.x) * share} ${here.y + (next.y - here.y) * share}`;
  }
  return path;
}

class Canvas {
  constructor() {
    this.element = byId("canvas");
    this.camera = { x: 0, y: 0, scale: 1 };
    this.width = 0; // That for which the camera was set.
  }

  draw(graph) {
    this.graph = graph;
    this.layout = graph.layOut(sizeOf);
    const { shown, edges } = this.layout;
    for (const unit of shown) unit.element = this.unitElement(unit);
    for (const edge of edges) edge.element = svg("path", { class: `edge ${edge.kind}`, d: curve(edge.points) });
    const [boxes, nodes] = [true, false].map((isOpen) => shown.filter((unit) => !!unit.isOpen === isOpen));
    const elements = [...boxes, ...edges, ...nodes].map((each) => each.element);
    byId("scene").replaceChildren(...elements, ...boxes.map((unit) => this.headingElement(unit)));
    paint(nodes, graph);
  }

  unitElement(unit) {
    const { x, y, width, height } = unit.place, lines = linesOf(unit);
    const traits = [unit.parts && "group", unit.isEnd && "end", unit.flag?.startsWith("first") && "first"];
    const element = svg("g", {
      id: unit.id,
      class: unit.isOpen ? "box" : ["node", ...traits.filter(Boolean)].join(" "),
      role: "treeitem",
      "aria-label": lines.map(([text]) => text).join(" "),
      transform: `translate(${x - width / 2} ${y - height / 2})`,
    });
    element.unit = unit;
    element.append(svg("rect", { class: "frame", width, height, rx: 6 }));
    if (unit.parts) element.setAttribute("aria-expanded", !!unit.isOpen);
    if (unit.isOpen) return element;
    element.append(...lines.map(([text, kind], i) => svg("text", { class: kind, x: width / 2, y: 17 + 15 * i }, text)));
    if (unit.parts) {
      element.append(svg("text", { x: 13, y: height / 2 + 4 }, "+"), svg("rect", { class: "toggle", width: 24, height }));
    }
    return element;
  }

  // It sits on the box's top edge, between the arrows that enter, and is cut short if they leave no room.
  headingElement(unit) {
    const path = shortPath(unit), { y, height } = unit.place;
    const whole = ["\u2212", path !== unit.title && path, unit.kind === "cut" && unit.steps, unit.title].filter(Boolean).join(" ");
    const widthFor = (text) => widthOf(text, "600 12px") + 8;
    const [x, room] = gapFor(widthFor(whole), unit.place, this.layout.edges);
    let text = whole;
    while (text.length > 2 && widthFor(text) > room) text = clipped(text, text.length - 1);
    const element = svg("g", { class: "heading", transform: `translate(${x} ${y - height / 2 - 8})` },
      svg("title", {}, whole.slice(2)),
      svg("rect", { width: widthFor(text), height: 16, rx: 3 }),
      svg("text", { x: 4, y: 12 }, text),
      svg("rect", { class: "toggle", width: 16, height: 16 }));
    return Object.assign(element, { unit });
  }

  mark(selected, matches) {
    const matching = new Set(matches.map((unit) => this.graph.standIn(unit)));
    for (const unit of this.layout.shown) {
      unit.element.classList.toggle("selected", unit === selected);
      unit.element.classList.toggle("match", matching.has(unit));
      unit.element.setAttribute("aria-selected", unit === selected);
    }
    for (const { element, tail, head } of this.layout.edges) {
      element.classList.toggle("near", tail === selected || head === selected);
    }
    this.element.setAttribute("aria-activedescendant", selected?.id ?? "");
  }

  pan(dx, dy) {
    const camera = this.camera;
    camera.x += dx;
    camera.y += dy;
    byId("scene").setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
  }

  zoom(factor, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2) {
    const camera = this.camera, ratio = Math.min(Math.max(camera.scale * factor, 0.02), 4) / camera.scale;
    camera.scale *= ratio;
    this.pan((x - camera.x) * (1 - ratio), (y - camera.y) * (1 - ratio));
  }

  // Shows it all, or its top if that would take a scale under `least`.
  fit(least = 0) {
    const { width, height } = this.layout, { clientWidth, clientHeight } = this.element;
    const scale = Math.max(Math.min(clientWidth / width, clientHeight / height, 1.1), least, 0.02);
    this.camera = { x: (clientWidth - width * scale) / 2, y: Math.max((clientHeight - height * scale) / 2, 0), scale };
    this.pan(0, 0);
  }

  // Where the middle of a unit's top edge is on the screen.
  anchorOf({ place }) {
    const { x, y, scale } = this.camera;
    return { x: x + place.x * scale, y: y + (place.y - place.height / 2) * scale };
  }

  // Pans no further than it must. Of a box that is too large, it shows the start.
  bringIntoView(unit) {
    const { clientWidth, clientHeight } = this.element, { scale } = this.camera, { x, y } = this.anchorOf(unit);
    const width = unit.place.width * scale, height = unit.place.height * scale;
    if (unit.isOpen && width > clientWidth - 32) return this.bringIntoView(unit.parts[0]);
    const shift = (start, size, room) => Math.max(Math.min(0, room - 16 - start - size), 16 - start);
    this.pan(shift(x - width / 2, width, clientWidth), shift(y, height, clientHeight));
  }

  // Large enough to read, and in the middle unless it already is in view.
  focusOn(unit) {
    const isSmall = this.camera.scale < LEGIBLE;
    if (isSmall) this.camera.scale = 1;
    if (isSmall || !this.isInView(unit)) {
      const { x, y } = this.anchorOf(unit), { clientWidth, clientHeight } = this.element, { scale } = this.camera;
      const fits = this.layout.width * scale <= clientWidth;
      const dx = fits ? (clientWidth - this.layout.width * scale) / 2 - this.camera.x : clientWidth / 2 - x;
      this.pan(dx, Math.min(clientHeight / 3 - y, -this.camera.y));
    }
    this.bringIntoView(unit);
  }

  isInView(unit) {
    const { x, y } = this.anchorOf(unit), { clientWidth, clientHeight } = this.element;
    return x > 0 && x < clientWidth && y > 0 && y < clientHeight - 40;
  }

  // What was in the middle stays there, and what is selected stays in view.
  resized() {
    const { clientWidth, clientHeight } = this.element, { selected } = this.graph;
    if (!clientWidth || !clientHeight) return;
    if (this.width) this.pan((clientWidth - this.width) / 2, 0);
    else this.fit(LEGIBLE);
    if (selected) this[this.width ? "bringIntoView" : "focusOn"](selected);
    else if (!this.layout.shown.some((unit) => !unit.isOpen && this.isInView(unit))) this.focusOn(this.layout.shown[0]);
    this.width = clientWidth;
  }
}
