// One tab's items and groups: which are open, which match a search, and where dagre puts them.

const FIRST_NODES = 22; // Groups start open as far as this allows.
const MAX_NODES = 90; // Beyond this, opening a group closes those that were opened longest ago.
const MAX_USES = 4; // A weight in a loop would have an arrow past every step, and take long to lay out.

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

const precise = (value, digits) => String(Number.isFinite(value) ? Number(value.toPrecision(digits)) : value);
const FLAGS = ["first NaN", "first infinite", "NaN", "infinite"]; // A group bears the first that any of its ops has.

// Numbers by item. A group has their sum if they add up, and otherwise the largest.
class Measure {
  constructor({ numbers, ...rest }, items) {
    Object.assign(this, rest);
    this.known = new Map(numbers.map(([index, number]) => [items[index], Number(number)]));
    // As many digits as it takes to tell the user's numbers apart.
    const distinct = (digits) => new Set([...this.known.values()].map((number) => precise(number, digits))).size;
    const all = this.addsUp ? 0 : distinct(7);
    for (this.digits = 4; all && distinct(this.digits) < all; ) this.digits++;
  }

  of(unit) {
    if (unit.parts && !this.known.has(unit)) {
      const larger = (a, b) => (Number.isNaN(a) || Math.abs(a) >= Math.abs(b) ? a : b);
      const found = unit.parts.map((part) => this.of(part)).filter((number) => number !== undefined);
      this.known.set(unit, found.length ? found.reduce(this.addsUp ? (a, b) => a + b : larger) : undefined);
    }
    return this.known.get(unit);
  }

  spell(number, digits = this.digits) {
    return this.addsUp ? scaled(number, this.unit) : precise(number, digits);
  }

  label(unit, digits) {
    const number = this.of(unit);
    if (number === undefined) return "";
    return (!unit.parts ? "" : this.addsUp ? "total " : "largest ") + this.spell(number, digits);
  }
}

class Graph {
  constructor(data, texts) {
    const { title, note, sentences, headings } = data;
    Object.assign(this, { title, note, sentences, headings });
    this.items = data.items.map(([title, path, shape, status, flag, isEnd, pairs, links], index) => {
      const facts = {};
      for (let i = 0; i < pairs.length; i += 2) facts[texts[pairs[i]]] = texts[pairs[i + 1]];
      const item = { title: texts[title], path: texts[path], shape: texts[shape], status: texts[status] };
      return Object.assign(item, { index, flag: texts[flag], isEnd, facts, links, from: [], to: [], items: [item] });
    });
    this.edges = data.edges.map(([a, b, kind]) => ({ a: this.items[a], b: this.items[b], kind: texts[kind] }));
    for (const { a, b } of this.edges) {
      a.to.push(b);
      b.from.push(a);
    }
    this.rows = data.rows.map(([index, cells]) => ({ item: this.items[index], cells }));
    this.measures = data.measures.map((each) => new Measure(each, this.items));
    // The first is shown first: what the user asked for, else what a rerun or rewrite did, else what costs.
    this.colourings = [...this.measures];
    if (this.items.some((item) => item.status)) this.colourings.splice(+!!this.measures[0]?.isGiven, 0, { title: "Status" });
    this.colouring = this.colourings[0];
    this.units = [];
    this.root = this.build({ parts: data.parts, title }, null);
    this.root.isOpen = true;
    this.opened = new Set(); // Oldest first.
    this.selected = this.items[data.focus ?? -1];
    this.openFirst();
    if (this.selected) this.open(this.selected.parent);
  }

  build(part, parent) {
    const unit = typeof part === "number" ? this.items[part] : { kind: part.kind, path: part.path ?? "", shape: "" };
    Object.assign(unit, { parent, graph: this, id: `unit${this.units.length}` });
    this.units.push(unit);
    if (typeof part === "number") return unit;
    unit.parts = part.parts.map((each) => this.build(each, unit));
    unit.items = unit.parts.flatMap((each) => each.items);
    unit.flag = FLAGS.find((flag) => unit.parts.some((each) => each.flag === flag));
    unit.facts = part.site ? { Site: part.site } : {};
    unit.title = part.title;
    if (!part.title) {
      // It is named for its dearest ops.
      const costs = (each) => this.measures.map((measure) => Math.abs(measure.of(each) ?? 0));
      const dearer = (a, b) => b.costs.map((cost, i) => cost - a.costs[i]).find(Boolean) ?? 0;
      const named = unit.parts.flatMap((each) => each.named ?? [{ title: each.title, costs: costs(each) }]);
      const titles = [...new Set((unit.named = named).sort(dearer).map((each) => each.title))];
      unit.title = titles.slice(0, 3).join(", ") + (titles.length > 3 ? ", \u2026" : "");
    }
    if (part.period) this.countSteps(unit, part.period, 0);
    return unit;
  }

  // Gives each part of a repeat its round, and each cut its range. Returns how many parts there have been.
  countSteps(group, period, count) {
    for (const part of group.parts) {
      const first = Math.floor(count / period);
      count = part.kind === "cut" ? this.countSteps(part, period, count) : count + 1;
      const last = Math.floor((count - 1) / period);
      part.steps = first === last ? `step ${first}` : `steps ${first}\u2013${last}`;
    }
    return count;
  }

  openFirst() {
    const isMixed = (unit) => unit.items.some((item) => item.status !== unit.items[0].status);
    const waiting = [...this.root.parts];
    let count = waiting.length;
    for (const unit of waiting) {
      const isAll = unit.items.length > 0.8 * this.items.length && unit.kind === "module";
      const isWanted = unit.parts && (!unit.named || this.items.length <= FIRST_NODES);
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

  // Three lists: exact names, whole words, and parts of words. So `h.1` finds that layer, its ops, and then `h.10`.
  search(query) {
    const whole = query.trim().toLowerCase(), found = [[], [], []];
    if (!whole) return found;
    const words = whole.split(/\s+/), flags = { nan: "NaN", inf: "infinite", infinite: "infinite" };
    const isFlag = (word) => Object.hasOwn(flags, word);
    const asked = words.filter(isFlag).map((word) => flags[word]), others = words.filter((word) => !isFlag(word));
    const patterns = others.map((word) => new RegExp(`(?<![a-z0-9])${word.replace(/[^\w]/g, "\\$&")}(?![a-z0-9])`));
    for (const unit of this.units) {
      if (unit.parts && unit.kind !== "module") continue;
      const { Site, Node, Weight, Module, Class, Source = "", Values = "" } = unit.facts;
      if (!asked.every((flag) => !unit.parts && unit.flag && Values.includes(flag))) continue;
      if (!unit.names) {
        const isAlone = !unit.parts && unit.path !== unit.parent.path; // It stands for a module of one op.
        const module = unit.parts ? Site : isAlone && Module, call = module && !module.includes("#") && `${module}#0`;
        const own = [unit.title, Site, Node, Weight, call, ...(unit.parts || isAlone ? [unit.path, module, Class] : [])];
        unit.names = own.filter(Boolean).map((text) => text.toLowerCase());
        unit.text = [...unit.names, unit.path, Module, unit.status, Source.split(/[\\/]/).pop()].join("\n").toLowerCase();
      }
      if (asked.length ? !others.length && unit.flag.startsWith("first") : unit.names.includes(whole)) found[0].push(unit);
      else if (others.every((word) => unit.text.includes(word))) {
        found[patterns.every((pattern) => pattern.test(unit.text)) ? 1 : 2].push(unit);
      }
    }
    return found;
  }

  // Gives each shown unit a `place`, and returns the edges between them and the size of it all.
  layOut(sizeOf) {
    const layout = new dagre.graphlib.Graph({ compound: true });
    layout.setGraph({ ranksep: 40, nodesep: 28, edgesep: 14, marginx: 16, marginy: 16 });
    const shown = this.shown();
    for (const unit of shown) {
      layout.setNode(unit.id, unit.isOpen ? {} : sizeOf(unit));
      if (unit.parent.parent) layout.setParent(unit.id, unit.parent.id);
    }
    const standIns = this.items.map((item) => this.standIn(item));
    const uses = new Map();
    for (const { a, b, kind } of this.edges) {
      const tail = standIns[a.index], head = standIns[b.index];
      if (tail !== head && (!kind || !layout.hasEdge(tail.id, head.id))) {
        if (a.facts.Weight && uses.set(a, (uses.get(a) ?? 0) + 1).get(a) > MAX_USES) continue;
        layout.setEdge(tail.id, head.id, { tail, head, kind });
      }
    }
    dagre.layout(layout);
    for (const unit of shown) unit.place = layout.node(unit.id);
    const { width, height } = layout.graph();
    return { shown, edges: layout.edges().map((edge) => layout.edge(edge)), width, height };
  }
}
