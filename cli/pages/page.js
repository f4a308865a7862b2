// The page's controls, and its updates under `--watch`. What the reader has chosen is kept apart from the data.
"use strict";

const POLL_MILLISECONDS = 1000;
// The command may take this long over a refresh before the page calls itself stale.
const PATIENCE_MILLISECONDS = 30000;
const LARGEST_SMOOTHING = 0.3;
const SIGNS = {
  "<=": order => order <= 0, ">=": order => order >= 0, "!=": order => order !== 0, "==": order => order === 0,
  "=": order => order === 0, "<": order => order < 0, ">": order => order > 0,
};

const parts = new Map();
const charts = new Map();
const staleCharts = new Set();
const chosen = {sorts: new Map(), hidden: new Set(), steps: new Map(), colours: new Map()};
let data, scene, controls, isDragging = false, drawingMilliseconds = 0;

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const made = (tag, settings = {}) => Object.assign(document.createElement(tag), settings);
const fromHtml = html => made("template", {innerHTML: html}).content;

function start(name, liveFolder) {
  data = parts.get(name);
  controls = document.querySelector("form");
  controls?.addEventListener("input", soon(render));
  controls?.addEventListener("submit", event => event.preventDefault());
  addEventListener("click", ({target}) => target.matches(".results th") && sortBy(target));
  addEventListener("pointerdown", ({button}) => { isDragging = button === 0; }, true);
  for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => { isDragging = false; });
  addEventListener("scroll", soon(drawVisible));
  addEventListener("resize", soon(render));
  addEventListener("beforeprint", () => [...staleCharts].forEach(draw));
  render();
  if (liveFolder) follow(liveFolder);
}

// However often it is called, `work` is done once, when the events that are waiting have been handled.
function soon(work) {
  let timer;
  return () => {
    timer ??= setTimeout(() => { timer = undefined; work(); }, 30);
  };
}

function render() {
  scene = controls ? currentScene() : {};
  if (controls) {
    all(".results table").forEach(arrange);
    all("[data-media]").forEach(showMedia);
    describe();
  }
  findCharts();
  for (const chart of charts.values()) staleCharts.add(chart);
  drawVisible();
}

// Charts

function findCharts() {
  for (const [element, chart] of charts) {
    if (element.isConnected) continue;
    Plotly.purge(chart.plot);
    charts.delete(element);
    staleCharts.delete(chart);
  }
  for (const element of all("[data-chart]").filter(each => !charts.has(each))) {
    charts.set(element, new Chart(element, toggleHidden));
    staleCharts.add(charts.get(element));
  }
}

// One at a time, so that the controls answer in between. A chart out of sight waits until it comes near.
function drawVisible() {
  const distance = ({element}) => {
    const {top, bottom, width} = element.getBoundingClientRect();
    return width ? Math.max(top - innerHeight, -bottom, 0) : Infinity;
  };
  const [next] = [...staleCharts].filter(chart => distance(chart) < 300).sort((a, b) => distance(a) - distance(b));
  if (!next) return;
  draw(next);
  drawNext();
}
const drawNext = soon(drawVisible);

function draw(chart) {
  if (!chart.element.clientWidth) return;
  staleCharts.delete(chart);
  const began = performance.now();
  chart.draw(scene);
  drawingMilliseconds += performance.now() - began;
}

function toggleHidden(id) {
  if (!chosen.hidden.delete(id)) chosen.hidden.add(id);
  render();
}

// The runs and groups that pass the filter, with their colours, and all else that a chart depends on.
function currentScene() {
  const {runs: runFilter, keys: keyFilter, smoothing, singly} = controls.elements;
  const keyTerms = termsOf(keyFilter.value);
  const isWanted = term => !term.isNegated;
  for (const element of all("[data-key]")) {
    const has = ({text}) => element.dataset.key.toLowerCase().includes(text);
    const wanted = keyTerms.filter(isWanted);
    element.hidden = (wanted.length > 0 && !wanted.some(has)) || keyTerms.some(term => term.isNegated && has(term));
  }
  const {numbers, problem} = passing(termsOf(runFilter.value));
  const runs = data.runs.map((run, number) => ({...run, number, ...curvesOf(run)})).filter(run => numbers.has(run.number));
  const groups = data.groups.map((name, number) => ({id: `group ${name}`, name, number, place: number}))
    .filter(group => runs.some(run => run.group === group.number));
  const coloured = data.groups.length ? groups : runs;
  giveColours(coloured);
  for (const each of coloured) each.isHidden = chosen.hidden.has(each.id) && each.colour !== GREY;
  for (const run of data.groups.length ? runs : []) {
    const {id, colour, isHidden} = groups.find(group => group.number === run.group) ?? {colour: GREY};
    Object.assign(run, {id, colour, isHidden});
  }
  const longest = data.x === "time" ? highest(data.runs.map(run => curvesOf(run).lastX)) : null;
  return {
    runs, groups, problem, x: data.x, params: new Map(data.params), hasSeveralRuns: data.runs.length > 1,
    smoothing: LARGEST_SMOOTHING * (smoothing.value / smoothing.max) ** 2,
    showsSingleRuns: singly.checked, isCrowded: runs.length > COLOURS.length,
    timeUnit: longest === null ? undefined : TIME_UNITS.find(([, size]) => longest >= 3 * size || size === 1),
  };
}

// Colours cannot tell many apart, so only the first few get one. Each keeps its own for as long as it is among those.
function giveColours(candidates) {
  const leading = [...candidates].sort((a, b) => a.place - b.place).slice(0, COLOURS.length).map(each => each.id);
  const colours = new Map([...chosen.colours].filter(([id]) => leading.includes(id)));
  const free = COLOURS.filter(colour => ![...colours.values()].includes(colour));
  for (const id of leading) if (!colours.has(id)) colours.set(id, free.shift());
  for (const each of candidates) each.colour = colours.get(each.id) ?? GREY;
  chosen.colours = colours;
}

// A run's arrays are unpacked when a chart first needs them.
function curvesOf(run) {
  const part = parts.get(run.curves);
  if (!part.opened) {
    const arrays = [], lines = new Map(), numbers = new Map(part.lines);
    const array = number => (arrays[number] ??= unpacked(part.arrays[number]));
    const line = key => {
      if (numbers.has(key) && !lines.has(key)) lines.set(key, lineOf(...numbers.get(key).map(array)));
      return lines.get(key);
    };
    const lastX = data.x === "time" ? highest(part.lines.map(([, [xs]]) => array(xs).at(-1))) : 0;
    part.opened = {line, marks: part.marks, lastX};
  }
  return part.opened;
}

function describe() {
  const {share, count, singly} = controls.elements;
  singly.parentElement.hidden = !data.groups.length;
  share.value = scene.smoothing ? `${digits(100 * scene.smoothing, 2)}%` : "off";
  const isFiltered = scene.runs.length < data.runs.length;
  count.value = scene.problem ?? (isFiltered ? `${scene.runs.length} of ${data.runs.length} runs` : "");
  count.className = scene.problem ? "problem" : "";
  const bands = "Each setting's mean ± its standard deviation, dotted where it is of fewer runs. ";
  const noted = (kind, text) => (scene.runs.some(run => run.marks?.some(mark => mark[0] === kind)) ? text : "");
  const trouble = noted("back", "◀ a rollback, ") + noted("alert", "◆ an alert, ");
  const marks = `★ the best, ✖ the stop, ${scene.isCrowded ? "" : `${trouble}○ a kept checkpoint, `}`;
  const hasMarks = !data.groups.length || scene.showsSingleRuns;
  const text = `${data.groups.length ? bands : ""}${hasMarks ? marks : ""}▲ NaN or infinity.`;
  for (const element of all(".about")) element.textContent = text;
}

// Tables and the filter

// Words stand apart, and quotes hold one together. A minus before a term turns it round.
function termsOf(text) {
  const words = text.toLowerCase().replace(/\s*(<=|>=|!=|==|=|<|>)\s*/g, "$1").match(/(?:"[^"]*"?|[^\s"])+/g) ?? [];
  return words.map(word => ({isNegated: word[0] === "-", text: word.replace(/^-/, "").replaceAll('"', "")}))
    .filter(term => term.text);
}

const valueOf = cell => cell.title || cell.textContent;
const numberIn = text => (text.trim() ? Number(text.replace(/^(-?)inf$/i, "$1Infinity")) : NaN);
// A cell may have words after its number, as in "0.5 ± 0.1".
const leadingNumber = text => numberIn(text.split(" ")[0]);

// The numbers of the runs whose rows meet all `terms`. A term is a condition on a column, or else text in any cell.
function passing(terms) {
  const [header, ...rows] = document.querySelector("table[data-of=run]")?.rows ?? [];
  const headings = [...header?.cells ?? []];
  let problem;
  const tests = terms.map(({text, isNegated}) => {
    const [, name, sign, limit] = text.match(/^(.+?)(<=|>=|!=|==|=|<|>)(.*)$/) ?? [];
    // A param may be called like one of the first columns, and then it is the one that is meant.
    const column = headings.findLastIndex(cell => [cell.dataset.name, cell.textContent].some(each => each.toLowerCase() === name));
    const has = row => [...row.cells].some(cell => valueOf(cell).toLowerCase().includes(text));
    if (column >= 0) return row => !limit || meets(valueOf(row.cells[column]).toLowerCase(), sign, limit) !== isNegated;
    if (name && !rows.some(has)) problem = `No column is called ${name}`;
    return row => has(row) !== isNegated;
  });
  return {numbers: new Set(rows.filter(row => tests.every(test => test(row))).map(row => Number(row.dataset.number))), problem};
}

function meets(value, sign, limit) {
  if (!value) return sign === "!=";
  if (isNaN(numberIn(limit))) {
    const texts = [value, value.split(": ")[0]];  // So that status=stopped holds whatever the reason.
    return SIGNS[sign](texts.includes(limit) ? 0 : value.localeCompare(limit));
  }
  const number = leadingNumber(value);
  return SIGNS[sign](number === numberIn(limit) ? 0 : number - numberIn(limit));
}

function sortBy(heading) {
  const table = heading.closest("table");
  chosen.sorts.set(table.dataset.of, {name: heading.textContent, sign: heading.ariaSort === "ascending" ? -1 : 1});
  arrange(table);
}

// Hide, colour and sort the rows. Numbers sort as numbers and before texts, and empty cells stay last.
function arrange(table) {
  const [header, ...rows] = table.rows;
  const shown = new Map((table.dataset.of === "run" ? scene.runs : scene.groups).map(each => [each.number, each]));
  for (const row of rows) {
    const each = shown.get(Number(row.dataset.number));
    row.hidden = !each;
    if (each) row.style.setProperty("--colour", each.colour);
  }
  const {name, sign} = chosen.sorts.get(table.dataset.of) ?? {};
  const heading = [...header.cells].findLast(cell => cell.textContent === name);
  for (const cell of header.cells) cell.ariaSort = cell !== heading ? null : sign > 0 ? "ascending" : "descending";
  if (!heading) return;
  const text = row => valueOf(row.cells[heading.cellIndex]);
  const number = row => leadingNumber(text(row));
  const sorted = [...rows].sort((a, b) => !text(a) - !text(b)
    || isNaN(number(a)) - isNaN(number(b))
    || sign * (number(a) - number(b) || text(a).localeCompare(text(b), "en", {numeric: true}))
    || a.dataset.number - b.dataset.number);
  header.after(...sorted);
}

// Media

// One slider moves all runs, each of which shows its latest up to that step. At its end it stays with the newest.
function showMedia(element) {
  const {key, kind, figures, runs: having, most} = JSON.parse(element.dataset.media);
  const id = `${kind} ${key}`;
  if (!element.firstChild) {
    const label = made("label", {textContent: "Step"});
    label.append(made("input", {type: "range", min: 0, ariaLabel: `The step of ${key}`}), made("output"));
    element.append(label, made("div", {className: "grid"}), made("p"));
  }
  const [label, grid, remark] = element.children, [slider, output] = label.children;
  const runs = new Map(scene.runs.map(run => [run.number, run]));
  const shown = figures.filter(({run}) => runs.has(run)).slice(0, most);
  const others = having.filter(run => runs.has(run)).length - shown.length;
  remark.textContent = [
    shown.some(figure => figure.isThinned) && "Some steps are left out, to keep the page small.",
    others && `Runs that have this key too: ${others}. ${figures.length < having.length ? "--where" : "The filter"} chooses among them.`,
  ].filter(Boolean).join(" ");
  const steps = [...new Set(ascending(shown.flatMap(({frames}) => frames.map(([step]) => step))))];
  const place = Math.max(steps.findLastIndex(step => step <= (chosen.steps.get(id) ?? Infinity)), 0);
  label.hidden = steps.length < 2;
  Object.assign(slider, {max: steps.length - 1, value: place, oninput: () => {
    chosen.steps.set(id, slider.value === slider.max ? Infinity : steps[slider.value]);
    showMedia(element);
    findCharts();
    drawVisible();
  }});
  output.value = steps[place] ?? "";
  while (grid.children.length > shown.length) grid.lastChild.remove();
  shown.forEach(({run: number, frames}, index) => {
    const run = runs.get(number);
    const [step, part] = frames.findLast(([each]) => each <= steps[place]) ?? [];
    const figure = grid.children[index] ?? grid.appendChild(made("figure", {className: kind}));
    const caption = [scene.hasSeveralRuns && run.name, part ? `step ${step}` : "none up to here"].filter(Boolean).join(", ");
    const next = made("figure");
    next.append(made("figcaption", {textContent: caption}), fromHtml(parts.get(part) ?? ""));
    for (const image of all("img", next)) image.alt = key;
    morph(figure, next);
    figure.dataset.colour = run.colour;
    figure.style.setProperty("--colour", run.colour);
    for (const chart of all("[data-chart]", figure)) if (charts.has(chart)) staleCharts.add(charts.get(chart));
  });
}

// Updates

// Make the children of `old` like those of `next`, and keep the elements that stay, with their scroll position and focus.
function morph(old, next) {
  const identity = node => `${node.nodeName} ${node.dataset?.id ?? ""} ${node.matches?.("[data-chart]")}`;
  const spare = new Map();
  for (const node of old.childNodes) spare.set(identity(node), [...spare.get(identity(node)) ?? [], node]);
  const pairs = [...next.childNodes].map(node => [spare.get(identity(node))?.shift(), node]);
  for (const nodes of spare.values()) nodes.forEach(node => node.remove());
  let place = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept === place) place = place.nextSibling;
    else old.insertBefore(kept ?? node, place);
    if (!kept || kept.matches?.("[data-own]")) continue;
    if (!kept.attributes) {
      if (kept.data !== node.data) kept.data = node.data;
      continue;
    }
    for (const {name} of [...kept.attributes]) if (!node.hasAttribute(name) && name !== "hidden") kept.removeAttribute(name);
    for (const {name, value} of node.attributes) if (kept.getAttribute(name) !== value) kept.setAttribute(name, value);
    if (!kept.matches("[data-chart], [data-media]")) morph(kept, node);
  }
}

let announced = {};

// Called by the script that `resultbus report --watch` rewrites at each refresh.
function announce(root, time) {
  if (time !== announced.time) announced = {root, time, heardAt: Date.now()};
}

async function follow(folder) {
  const load = name => new Promise((resolve, reject) => {
    const script = made("script", {src: `${folder}/${name}`});
    script.onload = () => resolve(script.remove());
    script.onerror = () => reject(script.remove());
    document.head.append(script);
  });
  const need = name => parts.has(name) || load(`part-${name}.js`);
  let shown;
  for (;;) {
    let isThere = true;
    try {
      await load(`index.js?${Date.now()}`);
      const {root} = announced;
      if (root !== shown) {
        await need(root);
        await Promise.all(parts.get(root).parts.map(need));
        if (!isDragging) {
          update(root);
          shown = root;
        }
      }
    } catch (error) {
      if (error) throw error;
      isThere = false;
    }
    const isLive = isThere && Date.now() - announced.heardAt < PATIENCE_MILLISECONDS;
    controls.elements.live.value = isLive ? "● live" : "No longer live";
    controls.elements.live.className = isLive ? "" : "problem";
    // Drawing hundreds of runs takes a while, and the controls need their share of the time.
    const pause = POLL_MILLISECONDS + Math.min(2 * drawingMilliseconds, PATIENCE_MILLISECONDS / 3);
    drawingMilliseconds = 0;
    await new Promise(resolve => setTimeout(resolve, pause));
  }
}

function update(root) {
  data = parts.get(root);
  const needed = new Set([root, ...data.parts]);
  for (const name of parts.keys()) if (!needed.has(name)) parts.delete(name);
  document.title = data.title;
  // Rows that are added above must not push away what the reader is looking at.
  const distance = element => {
    const {top, bottom} = element.getBoundingClientRect();
    return Math.max(top - innerHeight / 2, innerHeight / 2 - bottom, 0);
  };
  const [anchor] = all(".results, .grid > div > .chart, section > .chart, [data-media]")
    .filter(element => element.clientWidth).sort((a, b) => distance(a) - distance(b));
  const top = anchor?.getBoundingClientRect().top, wasScrolled = scrollY > 0;
  morph(document.querySelector("main"), fromHtml(data.body));
  render();
  if (wasScrolled && anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
}
