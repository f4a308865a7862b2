// Drawing a chart with plotly from its description, for the runs that the reader has chosen.
"use strict";

// Paul Tol's colours, which people with colour blindness can tell apart.
const COLOURS = ["#0077bb", "#ee7733", "#009988", "#cc3311", "#aa3377", "#33bbee", "#999933", "#555555"];
const GREY = "#aaaaaa";
const MARKS = {kept: "circle-open", alert: "diamond", back: "triangle-left", stop: "x", best: "star"};
const MOST_POINTS_WITH_DOTS = 30;
// A param whose values span this factor was most likely searched on a log scale.
const WIDE = 30;
const MOST_VALUES_AS_TICKS = 5;
const TIME_UNITS = [["hours", 3600], ["minutes", 60], ["seconds", 1]];

// Plotly would read tags and entities in a name.
const asText = name => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const digits = (number, count = 6) => String(Number(number.toPrecision(count)));

// `of` is a run or a group. A click on it in the legend hides it in all charts.
function traceOf(of, settings) {
  const common = {type: "scatter", name: asText(of.name), legendgroup: of.id, legendrank: of.place, showlegend: false};
  return {...common, visible: of.isHidden ? "legendonly" : true, ...settings};
}

function lineTrace(of, x, y, settings = {}) {
  return traceOf(of, {
    x, y: y.map(value => (Number.isFinite(value) ? value : null)),
    mode: x.length > MOST_POINTS_WITH_DOTS ? "lines" : "lines+markers",
    line: {color: of.colour, width: 1.5}, marker: {size: 4}, opacity: of.colour === GREY ? 0.55 : 0.85, ...settings,
  });
}

function markTrace(of, symbol, marks, isSmall) {
  const style = symbol.includes("open")
    ? {size: 22, line: {width: 2, color: of.colour}} : {size: isSmall ? 9 : 15, line: {width: 1.2, color: "#111"}};
  return traceOf(of, {
    x: marks.map(mark => mark[1]), y: marks.map(mark => mark[2]), hovertext: marks.map(mark => asText(mark[3])),
    mode: "markers", marker: {symbol, color: of.colour, ...style},
  });
}

// A gap of one value would be too narrow to see, so each NaN and infinity is marked at the top of the chart.
function nonFiniteTraces(run, {xs, values}) {
  const places = values.flatMap((value, index) => (Number.isFinite(value) ? [] : [index]));
  return !places.length ? [] : [traceOf(run, {
    x: places.map(index => xs[index]), y: places.map(() => 0.98), yaxis: "y2", mode: "markers", cliponaxis: false,
    hovertext: places.map(index => String(values[index])), hoverinfo: "x+text+name",
    marker: {symbol: "triangle-up", size: 8, color: run.colour},
  })];
}

function runTraces({run, line, ys}, scene) {
  const showlegend = !scene.groups.length && run.colour !== GREY;
  const faint = {opacity: 0.2, line: {color: run.colour, width: 1}, mode: "lines"};
  const logged = settings => line.isThinned
    ? lineTrace(run, line.finiteXs, line.finite, settings) : lineTrace(run, line.xs, line.values, settings);
  if (scene.groups.length) return [scene.smoothing ? lineTrace(run, line.meanXs, ys, faint) : logged(faint)];
  if (!scene.smoothing) return [logged({showlegend})];
  const smooth = lineTrace(run, line.meanXs, ys, {showlegend, line: {color: run.colour, width: showlegend ? 2 : 1}});
  return run.colour === GREY ? [smooth] : [logged({...faint, opacity: 0.15, hoverinfo: "skip"}), smooth];
}

// Where some of its runs have stopped or have not yet arrived, the mean is of other runs, so its line is dotted.
function groupTraces(group, points, runs, isLogarithmic) {
  const x = points.map(point => point.x), means = points.map(point => point.mean);
  const lows = points.map(({mean, std, least}) => (isLogarithmic && mean <= std ? least : mean - std));
  const area = traceOf(group, {
    x: [...x, ...[...x].reverse()], y: [...points.map(({mean, std}) => mean + std), ...lows.reverse()],
    mode: "lines", line: {width: 0}, fill: "toself", fillcolor: `${group.colour}30`, hoverinfo: "skip",
  });
  const hovertext = points.map(({std, count}) => `${count > 1 ? `± ${digits(std, 2)}, ` : ""}${count} of ${runs} runs`);
  const line = {color: group.colour, width: group.colour === GREY ? 1 : 2};
  const dotted = lineTrace(group, x, means, {hovertext, line: {...line, dash: "dot"}});
  const ofAll = means.map((mean, index) => (points[index].count === runs ? mean : NaN));
  const solid = lineTrace(group, x, ofAll, {line, hoverinfo: "skip", showlegend: group.colour !== GREY});
  return group.colour === GREY ? [dotted, solid] : [area, dotted, solid];
}

// Each of these gives the `traces`, the `layout`, and for the buttons the `curves` and the `marked` values.
const FIGURES = {
  curves({key, isMain}, scene, isLogarithmic) {
    const found = scene.runs.map(run => ({run, line: run.line(key)})).filter(({line}) => line);
    const width = scene.smoothing * highest(found.map(({line}) => sum(line.counts)));
    for (const each of found) each.ys = scene.smoothing ? smoothed(each.line, width) : each.line.means;
    const bands = scene.groups.flatMap(group => {
      const members = found.filter(({run, ys}) => run.group === group.number && ys.length);
      return members.length ? [{group, points: band(members), runs: members.length}] : [];
    });
    const singles = scene.groups.length && !scene.showsSingleRuns ? [] : found;
    const bestOnTop = of => (a, b) => b[of].place - a[of].place;
    const traces = [
      ...[...singles].sort(bestOnTop("run")).flatMap(each => runTraces(each, scene)),
      ...bands.sort(bestOnTop("group")).flatMap(each => groupTraces(each.group, each.points, each.runs, isLogarithmic)),
      ...found.flatMap(({run, line}) => nonFiniteTraces(run, line)),
    ];
    const monitoring = isMain ? singles.map(({run}) => run).filter(run => run.metric === key).reverse() : [];
    for (const run of monitoring) {  // Above all the lines, and the best run's on top.
      for (const [kind, symbol] of Object.entries(MARKS)) {
        const marks = run.marks.filter(mark => mark[0] === kind);
        const isWanted = kind === "stop" || !scene.isCrowded || (kind === "best" && run.colour !== GREY);
        const isSmall = scene.isCrowded && (kind === "stop" || scene.groups.length > 0);
        if (marks.length && isWanted) traces.push(markTrace(run, symbol, marks, isSmall));
      }
    }
    const [unit, size] = scene.timeUnit ?? [null, 1];
    for (const trace of unit ? traces : []) trace.x = trace.x.map(x => x / size);
    const bests = new Map(monitoring.filter(run => run.best !== null).map(run => [run.sweep, run.best]));
    const curves = [
      ...singles.filter(({run}) => !run.isHidden).map(({line, ys}) => (scene.smoothing ? ys : line.finite)),
      ...bands.filter(({group}) => !group.isHidden).flatMap(({points}) => [-1, 1].map(
        side => points.map(({mean, std, least}) => (side < 0 && least > 0 && mean <= std ? least : mean + side * std)))),
    ];
    const xTitle = unit ?? (isMain || scene.x !== "step" ? scene.x : "");
    const showlegend = Boolean(isMain) && scene.hasSeveralRuns;
    return {traces, xTitle, yTitle: isMain ? key : "", showlegend, curves, marked: [...bests.values()]};
  },

  // The best run is drawn last, on top.
  bests({key, metric, sweep}, scene) {
    const values = scene.params.get(key);
    const isOfSweep = run => run.metric === metric && run.best !== null && (sweep === null || run.sweep === sweep);
    const runs = scene.runs.filter(run => isOfSweep(run) && !run.isHidden && values[run.number]).reverse();
    const numbers = runs.map(run => values[run.number][0]);
    const areNumbers = !numbers.includes(null);
    const y = runs.map(run => run.best);
    const trace = {
      type: "scatter", mode: "markers", name: "", cliponaxis: false, y,
      x: areNumbers ? numbers : runs.map(run => asText(values[run.number][1])),
      hovertext: runs.map(run => asText(run.name)), marker: {size: 9, opacity: 0.85, color: runs.map(run => run.colour)},
    };
    const isWide = lowest(numbers) > 0 && WIDE * lowest(numbers) <= highest(numbers);
    const cells = new Map(runs.map(run => values[run.number]));
    const ticks = cells.size <= MOST_VALUES_AS_TICKS ? {tickvals: [...cells.keys()], ticktext: [...cells.values()]} : {};
    const xaxis = !areNumbers ? {type: "category", categoryorder: "category ascending"}
      : isWide ? {type: "log", dtick: 1, ...ticks} : {type: "linear", ...ticks};
    return {traces: [trace], xaxis, curves: y.map(value => [value]), marked: y.slice(-1)};
  },

  bars({edges, counts, colour}) {
    const x = counts.map((_, index) => (edges[index] + edges[index + 1]) / 2);
    return {traces: [{type: "bar", name: "", x, y: counts, marker: {color: colour}}]};
  },

  lines({lines, star, xTitle, yTitle}) {
    const traces = lines.map(({name, isGrey, xs, values}) => lineTrace(
      {name, colour: isGrey ? "#cccccc" : COLOURS[0]}, unpacked(xs), unpacked(values)));
    if (star) traces.push(markTrace({name: "", colour: COLOURS[1]}, "star", [["", ...star]], false));
    return {traces, xTitle, yTitle};
  },
};

// One chart, with what the reader has done to it: that outlasts each drawing.
class Chart {
  constructor(element, onLegendClick) {
    this.element = element;
    this.onLegendClick = onLegendClick;
    this.buttons = Object.assign(document.createElement("div"), {className: "scales"});
    this.plot = document.createElement("div");
    this.scale = null;
    this.zoom = {};
    this.dragmode = "zoom";
    element.append(this.buttons, this.plot);
  }

  draw(scene) {
    if (scene.timeUnit !== this.scene?.timeUnit) delete this.zoom.xaxis;
    this.scene = scene;
    const spec = {...JSON.parse(this.element.dataset.chart), colour: this.element.closest("figure")?.dataset.colour};
    const figure = FIGURES[spec.kind](spec, scene, this.scale === "Log");
    const axis = (name, title) => ({
      gridcolor: "#e8e8e8", zeroline: false, automargin: true, hoverformat: ".6~g", exponentformat: "SI",
      minorloglabels: "complete",
      title: {text: asText(title ?? ""), standoff: 8}, ...(this.zoom[name] ? {range: [...this.zoom[name]]} : {autorange: true}),
    });
    const xaxis = {...axis("xaxis", figure.xTitle), hoverformat: ".12~g", ...figure.xaxis};
    const yaxis = {...axis("yaxis", figure.yTitle), ...this.offerScales(figure)};
    // Beside a wide chart, since the toolbar is above it.
    const isWide = this.element.clientWidth > 700;
    const legend = isWide ? {x: 1.01, y: 1, yanchor: "top"} : {orientation: "h", y: 0, yref: "container", yanchor: "bottom"};
    const layout = {
      height: spec.height, width: this.element.clientWidth, margin: {l: 10, r: 10, t: 30, b: 10},
      font: {family: "system-ui, sans-serif", size: 12}, hovermode: "closest", hoverlabel: {namelength: -1},
      xaxis, yaxis, yaxis2: {overlaying: "y", range: [0, 1], visible: false, fixedrange: true},
      showlegend: figure.showlegend ?? false, legend: {...legend, tracegroupgap: 0}, dragmode: this.dragmode,
    };
    // Not plotly's own buttons, among which is one that uploads the chart.
    const reset = {name: "Reset the zoom", icon: Plotly.Icons.home, click: () => this.view(this.scale, {})};
    const modeBarButtons = [["zoom2d", "pan2d", reset, "toImage"]];
    const isNew = !this.plot.data;
    Plotly.react(this.plot, figure.traces, layout, {displaylogo: false, doubleClick: false, showTips: false, modeBarButtons});
    if (isNew) this.listen();
  }

  // The y axis begins on the part that matters. Buttons give the whole range, and a log scale.
  offerScales({curves, marked}) {
    if (!curves) return {};
    const focus = focusOf(curves, marked);
    const isPositive = curves.every(values => values.every(value => value > 0));
    const scales = [...(focus ? ["Detail"] : []), "All", ...(isPositive || this.scale === "Log" ? ["Log"] : [])];
    const scale = scales.includes(this.scale) ? this.scale : scales[0];
    this.buttons.replaceChildren(...(scales.length > 1 ? scales : []).map(name => Object.assign(
      document.createElement("button"),
      {textContent: name, ariaPressed: name === scale, onclick: () => this.view(name, {xaxis: this.zoom.xaxis})},
    )));
    const range = scale === "Detail" && !this.zoom.yaxis ? {range: focus, autorange: false} : {};
    return {type: scale === "Log" ? "log" : "linear", ...range};
  }

  view(scale, zoom) {
    this.scale = scale;
    this.zoom = zoom;
    this.draw(this.scene);
  }

  listen() {
    this.plot.on("plotly_relayout", change => {
      this.dragmode = change.dragmode ?? this.dragmode;
      for (const name of ["xaxis", "yaxis"]) {
        if (Object.keys(change).some(key => key.startsWith(`${name}.range`))) this.zoom[name] = [...this.plot.layout[name].range];
      }
    });
    this.plot.on("plotly_doubleclick", () => this.view(this.scale, {}));
    this.plot.on("plotly_legenddoubleclick", () => false);
    this.plot.on("plotly_legendclick", ({data, curveNumber}) => {
      this.onLegendClick(data[curveNumber].legendgroup);
      return false;
    });
  }
}
