// One tab's items and groups: which are open, which match a search, and where dagre puts them.

const FIRST_NODES = 22; // Groups start open as far as this allows.
const MAX_NODES = 120; // Beyond this, opening a group closes those that were opened longest ago.

function scaled(value, unit = "") {
  if (!Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  if (!size) return `0 ${unit}`.trim();
  const power = Math.floor(Math.log10(size / 0.9995) / 3), rounded = Number(value.toPrecision(3));
  if (!unit || power < -3 || power > 4) {
    return `${size < 1e-3 || size >= 1e6 ? rounded.toExponential() : rounded} ${unit}`.trim();
  }
  const prefix = ["n", "\u00b5", "m", "", "k", "M", "G", "T"][power + 3];
  return `${Number((value / 1000 ** power).toPrecision(3))} ${prefix}${unit}`;
}

class Graph {
  constructor(data, texts) {
    this.title = data.title;
    this.note = data.note;
    this.items = data.items.map(([title, path, shape, status, isEnd, flops, saved, pairs, links], index) => {
      const facts = {};
      for (let i = 0; i < pairs.length; i += 2) facts[texts[pairs[i]]] = texts[pairs[i + 1]];
      const item = { title: texts[title], path: texts[path], shape: texts[shape], status: texts[status] };
      return Object.assign(item, { index, isEnd, flops, saved, facts, links, from: [], to: [], items: [item] });
    });
    this.edges = data.edges.map(([a, b, kind]) => ({ a: this.items[a], b: this.items[b], kind: texts[kind] }));
    for (const { a, b } of this.edges) {
      a.to.push(b);
      b.from.push(a);
    }
    this.units = [];
    this.root = this.build({ parts: data.parts, title: data.title }, null);
    this.root.isOpen = true;
    this.opened = new Set(); // Oldest first.
    this.colourings = this.findColourings(data.colouring);
    this.colouring = this.colourings[0];
    this.openFirst();
  }

  build(part, parent) {
    const unit = typeof part === "number" ? this.items[part] : { kind: part.kind, path: part.path ?? "", shape: "" };
    Object.assign(unit, { parent, graph: this, id: `unit${this.units.length}` });
    this.units.push(unit);
    if (typeof part === "number") return unit;
    unit.parts = part.parts.map((each) => this.build(each, unit));
    unit.items = unit.parts.flatMap((each) => each.items);
    const titles = [...new Set(unit.parts.flatMap((each) => each.titles ?? [each.title]))];
    if (!part.title) unit.titles = titles;
    unit.title = part.title || titles.slice(0, 3).join(", ") + (titles.length > 3 ? ", \u2026" : "");
    unit.flops = unit.parts.reduce((sum, each) => sum + each.flops, 0);
    unit.saved = unit.parts.reduce((sum, each) => sum + each.saved, 0);
    unit.facts = part.site ? { Site: part.site } : {};
    return unit;
  }

  // The first is shown first: what the user asked for, else what a rerun or rewrite did, else what costs.
  findColourings(given) {
    const found = [];
    if (given) {
      const numbers = new Map(given.numbers.map(([index, number]) => [this.items[index], Number(number)]));
      const larger = (a, b) => (Number.isNaN(a) || Math.abs(a) >= Math.abs(b) ? a : b);
      const of = (unit) => {
        const known = unit.items.filter((item) => numbers.has(item)).map((item) => numbers.get(item));
        return known.length ? known.reduce(given.addsUp ? (a, b) => a + b : larger) : undefined;
      };
      found.push({ title: given.title, of, unit: given.unit, isGiven: true });
    }
    if (this.items.some((item) => item.status)) found.push({ title: "status" });
    if (this.root.flops && given?.unit !== "FLOP") found.push({ title: "FLOPs", of: (unit) => unit.flops, unit: "FLOP" });
    if (this.root.saved) found.push({ title: "saved memory", of: (unit) => unit.saved, unit: "B" });
    return found;
  }

  openFirst() {
    const isMixed = (unit) => unit.items.some((item) => item.status !== unit.items[0].status);
    const waiting = [...this.root.parts];
    let count = waiting.length;
    for (const unit of waiting) {
      const isAll = unit.items.length > 0.8 * this.items.length && unit.kind === "module";
      const isWanted = unit.parts && (unit.kind !== "stretch" || this.items.length <= FIRST_NODES);
      // Where there are statuses, the room goes to the groups in which they differ.
      const isDull = !this.colouring?.of && unit.items[0].status && !isMixed(unit) && this.items.length > FIRST_NODES;
      if (!isWanted || isDull || (count + unit.parts.length - 1 > FIRST_NODES && !isAll)) continue;
      unit.isOpen = true;
      this.opened.add(unit);
      count += unit.parts.length - 1;
      waiting.push(...unit.parts);
    }
  }

  // The nodes and the open groups, in the order that they ran.
  shown(unit = this.root) {
    return unit.parts.flatMap((part) => (part.isOpen ? [part, ...this.shown(part)] : [part]));
  }

  // Opens a group and those around it.
  open(unit) {
    const needed = new Set();
    for (let each = unit; each.parent; each = each.parent) {
      each.isOpen = true;
      needed.add(each);
      this.opened.delete(each);
      this.opened.add(each);
    }
    for (const old of this.opened) {
      if (needed.has(old) || this.shown().length <= MAX_NODES) break;
      this.close(old);
    }
  }

  close(unit) {
    unit.isOpen = false;
    this.opened.delete(unit);
  }

  // The unit itself if it is shown, or else the closed group that hides it.
  standIn(unit) {
    let found = unit;
    for (let each = unit.parent; each; each = each.parent) if (!each.isOpen) found = each;
    return found;
  }

  // Exact names come first.
  search(query) {
    const whole = query.trim().toLowerCase();
    if (!whole) return [];
    const words = whole.split(/\s+/);
    const exact = [], others = [];
    for (const unit of this.units) {
      if (unit.parts && unit.kind !== "module") continue;
      const { Site = "", Node = "", Source = "", Values = "" } = unit.facts;
      unit.words ??= [unit.title, unit.path, Site, Node, unit.status ?? "", Source.split(/[\\/]/).pop()]
        .concat(Values.match(/nan|inf/gi)?.map((word) => (/inf/.test(word) ? "infinite" : word)) ?? [])
        .map((text) => text.toLowerCase());
      if (unit.words.includes(whole)) exact.push(unit);
      else if (words.every((word) => unit.words.some((text) => text.includes(word)))) others.push(unit);
    }
    return exact.concat(others);
  }

  // Gives each shown unit a `place`, and returns the edges between them and the size of it all.
  layOut(sizeOf) {
    const layout = new dagre.graphlib.Graph({ compound: true });
    layout.setGraph({ ranksep: 36, nodesep: 28, edgesep: 14, marginx: 16, marginy: 16 });
    const shown = this.shown();
    for (const unit of shown) {
      layout.setNode(unit.id, unit.isOpen ? {} : sizeOf(unit));
      if (unit.parent.parent) layout.setParent(unit.id, unit.parent.id);
    }
    const standIns = this.items.map((item) => this.standIn(item));
    for (const { a, b, kind } of this.edges) {
      const tail = standIns[a.index], head = standIns[b.index];
      if (tail !== head && (!kind || !layout.hasEdge(tail.id, head.id))) {
        layout.setEdge(tail.id, head.id, { tail, head, kind });
      }
    }
    dagre.layout(layout);
    for (const unit of shown) unit.place = layout.node(unit.id);
    const { width, height } = layout.graph();
    return { shown, edges: layout.edges().map((edge) => layout.edge(edge)), width, height };
  }
}
