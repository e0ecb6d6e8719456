// Draws a graph, and moves the camera over it. The user's text only ever becomes text nodes.

const byId = (id) => document.getElementById(id);
const STATUS_COLOURS = {
  changed: "yellow", computed: "orange", spliced: "blue", reused: "grey", skipped: "node", removed: "orange",
  "partly merged": "blue", "changed mode": "yellow", added: "yellow", "computed once": "grey", shim: "yellow",
};
const statusColour = (status) => `var(--${STATUS_COLOURS[status] ?? "node"})`;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS(byId("canvas").namespaceURI, tag), attributes, children);
const swatch = (colour, text) => [html("i", { style: `background: ${colour}` }), html("span", {}, text)];

const ruler = document.createElement("canvas").getContext("2d");
function widthOf(text, font) {
  ruler.font = `${font} system-ui, sans-serif`;
  return ruler.measureText(text).width;
}
const clipped = (text, length) => (text.length > length ? `${text.slice(0, Math.max(length - 1, 1))}\u2026` : text);

function statusCounts(unit) {
  const counts = new Map();
  for (const { status } of unit.items) counts.set(status, (counts.get(status) ?? 0) + 1);
  return counts;
}

// A path from the enclosing module on.
function shortPath(unit) {
  let around = unit.parent;
  while (around && !around.path) around = around.parent;
  if (!around) return unit.path;
  if (unit.path === around.path) return "";
  return unit.path.startsWith(`${around.path}.`) ? unit.path.slice(around.path.length + 1) : unit.path;
}

function linesOf(unit) {
  const size = unit.parts ? `${unit.items.length} ops` : unit.shape;
  return [clipped(unit.title, 40), clipped([shortPath(unit), size, unit.status].filter(Boolean).join(" \u00b7 "), 56)];
}

function sizeOf(unit) {
  const [title, rest] = linesOf(unit);
  return { width: Math.max(widthOf(title, "600 13px"), widthOf(rest, "11px")) + (unit.parts ? 56 : 22), height: 38 };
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
  }

  draw(graph) {
    this.graph = graph;
    this.layout = graph.layOut(sizeOf);
    const { shown, edges } = this.layout;
    for (const unit of shown) unit.element = this.unitElement(unit);
    for (const edge of edges) edge.element = svg("path", { class: `edge ${edge.kind}`, d: curve(edge.points) });
    const elements = (isOpen) => shown.filter((unit) => !!unit.isOpen === isOpen).map((unit) => unit.element);
    byId("scene").replaceChildren(...elements(true), ...edges.map((edge) => edge.element), ...elements(false));
    this.paint();
  }

  unitElement(unit) {
    const { x, y, width, height } = unit.place;
    const [title, rest] = linesOf(unit);
    const kind = unit.isOpen ? "box" : `node${unit.parts ? " group" : ""}${unit.isEnd ? " end" : ""}`;
    const transform = `translate(${x - width / 2} ${y - height / 2})`;
    const element = svg("g", { id: unit.id, class: kind, role: "treeitem", "aria-label": `${title} ${rest}`, transform });
    element.unit = unit;
    element.append(svg("rect", { class: "frame", width, height, rx: 6 }));
    if (unit.isOpen) {
      const heading = `\u2212 ${title} ${shortPath(unit)}`;
      const room = Math.floor((heading.length * (width - 12)) / widthOf(heading, "600 11px"));
      element.append(svg("text", { x: 6, y: 12 }, clipped(heading, room)));
    } else {
      element.append(svg("text", { x: width / 2, y: rest ? 16 : 24 }, title));
      element.append(svg("text", { class: "small", x: width / 2, y: 30 }, rest));
      if (unit.parts) element.append(svg("text", { x: 13, y: 23 }, "+"));
    }
    if (unit.parts) {
      element.setAttribute("aria-expanded", !!unit.isOpen);
      element.append(svg("rect", { class: "toggle", width: 24, height: unit.isOpen ? 16 : height }));
    }
    return element;
  }

  paint() {
    const nodes = this.layout.shown.filter((unit) => !unit.isOpen), { colouring } = this.graph;
    for (const stripe of this.element.querySelectorAll(".stripe")) stripe.remove();
    for (const unit of nodes) unit.element.firstChild.style.fill = "";
    const legend = !colouring ? [] : colouring.of ? this.paintNumbers(nodes, colouring) : this.paintStatuses(nodes);
    byId("legend").replaceChildren(...legend);
  }

  // The scale covers the nodes that are shown. Errors and the like span decades, and then it is logarithmic.
  paintNumbers(nodes, colouring) {
    const numbers = nodes.map(colouring.of), sizes = numbers.filter((n) => n && Number.isFinite(n)).map(Math.abs);
    const low = Math.min(...sizes), high = Math.max(0, ...sizes), isLog = !colouring.unit && high > 1000 * low;
    const colour = (number) => {
      if (!Number.isFinite(number)) return "var(--odd)";
      const size = Math.abs(number);
      const strength = size && (isLog ? 0.1 + (0.9 * Math.log(size / low)) / Math.log(high / low) : size / high);
      return `color-mix(in srgb, var(--${number < 0 ? "cold" : "heat"}) ${100 * strength}%, var(--node))`;
    };
    numbers.forEach((number, i) => {
      if (number !== undefined && number !== 0) nodes[i].element.firstChild.style.fill = colour(number);
    });
    const steps = isLog ? [low, Math.sqrt(low * high), high] : [high / 2, high];
    const signs = [-1, 1].filter((sign) => numbers.some((number) => Number.isFinite(number) && number * sign > 0));
    const stops = [0, ...signs.flatMap((sign) => steps.map((step) => sign * step))].sort((a, b) => a - b);
    const others = new Set(numbers.filter((number) => number !== undefined && !Number.isFinite(number)));
    const keys = [...stops, ...others].flatMap((number) => swatch(colour(number), scaled(number, colouring.unit)));
    return [html("b", {}, colouring.title), ...keys];
  }

  // A group of mixed statuses gets a stripe for each, wide enough to see however few its ops.
  paintStatuses(nodes) {
    for (const unit of nodes) {
      const counts = [...statusCounts(unit)], frame = unit.element.firstChild;
      if (counts.length === 1) {
        if (counts[0][0]) frame.style.fill = statusColour(counts[0][0]);
        continue;
      }
      const shares = counts.map(([, count]) => Math.max(count / unit.items.length, 0.1));
      const scale = (unit.place.width - 6) / shares.reduce((a, b) => a + b);
      let x = 3;
      counts.forEach(([status], i) => {
        const width = shares[i] * scale, style = `fill: ${statusColour(status)}`;
        frame.after(svg("rect", { class: "stripe", x, y: 3, width, height: unit.place.height - 6, style }));
        x += width;
      });
    }
    const statuses = [...statusCounts(this.graph.root).keys()].filter(Boolean);
    return statuses.flatMap((status) => swatch(statusColour(status), status));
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
    const scale = Math.max(Math.min(clientWidth / width, clientHeight / height, 1.2), least, 0.02);
    this.camera = { x: (clientWidth - width * scale) / 2, y: Math.max((clientHeight - height * scale) / 2, 0), scale };
    this.pan(0, 0);
  }

  // Where the middle of a unit's top edge is on the screen.
  anchorOf({ place }) {
    const { x, y, scale } = this.camera;
    return { x: x + place.x * scale, y: y + (place.y - place.height / 2) * scale };
  }

  bringIntoView(unit) {
    const { x, y } = this.anchorOf(unit), { clientWidth, clientHeight } = this.element;
    const isInside = x > 80 && x < clientWidth - 80 && y > 0 && y < clientHeight - 60;
    if (!isInside) this.pan(clientWidth / 2 - x, clientHeight / 3 - y);
  }
}
