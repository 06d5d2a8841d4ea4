"use strict";
// Shows the JSON that page.py embeds. All of it goes into text nodes: none is ever read as HTML.

const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const data = JSON.parse(byId("data").textContent);
const places = new Map(
  data.files.flatMap((file) => file.lines.map(([number, , id]) => [id, { file, number }])),
);
const MARKS = { "+": "added", "-": "removed", "~": "changed", ">": "moved" };
const CONTEXT = 3; // unchanged lines on each side of a change

// The address holds the state, so that a link opens the same view and Back goes back.
const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const go = (changes) => (location.hash = new URLSearchParams({ ...state(), ...changes }));
const pick = (items, name) => items.find((item) => item.name === name) ?? items[0];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function button(label, changes, isCurrent = false) {
  const node = element("button", "", ...[label].flat());
  if (isCurrent) node.setAttribute("aria-current", "true");
  node.onclick = () => go(changes);
  return node;
}

const choices = (key, names, current) => names.map((x) => button(x, { [key]: x }, x === current));

// Highlighting

const words = (list) => `\\b(?:${list.replaceAll(" ", "|")})\\b`;
function grammar(rules) {
  const common = {
    string: /"(?:[^"\\]|\\.)*"|(?<![\w'])'(?:[^'\\]|\\.)*'/,
    literal: /(?<![\w.$])\d(?:e[-+]|[\w.])*|\b(?:[Tt]rue|[Ff]alse|[Nn]one|inf|nan)\b/,
  };
  const groups = Object.entries({ ...common, ...rules });
  return new RegExp(groups.map(([name, x]) => `(?<${name}>${x.source ?? x})`).join("|"), "g");
}
const PYTHON = grammar({
  comment: /#.*/,
  keyword: words(
    "def class return for in if elif else while break continue and or not is lambda with as " +
      "import from del pass try except finally raise assert yield",
  ),
  value: /@[\w.]+|\b\w+(?=\()/,
});
const MLIR = grammar({
  value: /%[\w#-]+/,
  type: /\btensor<[^ ,>]*|![\w.]+|#\w+|\b(?:[fi]|bf)\d+\b/,
  op: /\b(?:tt|ttg|ttng|arith|math|scf|cf|gpu|ub)\.[\w.]+/,
});
const ASSEMBLY = grammar({
  comment: /\/\/.*|(?<=^|\s); .*/,
  value: /%[\w.]+|\b[vsa](?:\d+\b|\[\d+:\d+\])/,
  op: /(?<=^\s+(?:@\S+ +)?)[a-z][\w.:]*/,
  keyword: /(?<!\w)\.\w+|\$\w+/,
});
const GRAMMARS = {
  IR: grammar({
    value: /%[^\s,:()[\]<>*]+/,
    keyword: words("func scan while cond recompute in reverse yield return") + "|\\b(?:carries|xs|ys)(?=\\()",
    type: words("[fic]\\d+ bf16 u8 bool"),
    op: /(?<=^[^<(]* = )[a-z]\w*/,
  }),
  C: grammar({
    comment: /\/\*.*?\*\/|\/\/.*/,
    keyword: words("static const void for while if else return break continue goto inline"),
    type: words("(?:[fiu]|bf)\\d+(?:x\\d+)? char bool"),
    value: /\b\w+(?=\()/,
  }),
  Python: PYTHON,
  Triton: PYTHON,
  TTIR: MLIR,
  TTGIR: MLIR,
  PTX: ASSEMBLY,
  Error: PYTHON,
  AMDGCN: ASSEMBLY,
};

function tokens(text, language) {
  return [...text.matchAll(GRAMMARS[language])].map((match) => {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    return { kind, text: match[0], start: match.index };
  });
}

/** `before` is the same line with other operands, which are shown struck out. */
function highlight(text, language, before) {
  const node = element("span", "text");
  node.style.setProperty("--hang", `${Math.max(text.search(/\S/), 0) + 4}ch`);
  const old = tokens(before ?? "", language);
  let end = 0;
  tokens(text, language).forEach((token, i) => {
    node.append(text.slice(end, token.start));
    if (old[i] && old[i].text !== token.text) node.append(element("del", "", old[i].text));
    node.append(element("span", token.kind, token.text));
    end = token.start + token.text.length;
  });
  node.append(text.slice(end) || (end ? "" : " "));
  return node;
}

// Listings

function codeRow([mark, text, id, before], language) {
  const place = places.get(id);
  const gutter = element("span", "gutter", place?.number ?? "");
  if (place) gutter.title = `${place.file.name}:${place.number}`;
  const parts = [gutter, element("span", "mark", mark), highlight(text, language, before)];
  const row = element("div", `row ${MARKS[mark] ?? ""}`, ...parts);
  row.dataset.line = id;
  return row;
}

/** Runs of rows that are not `isShown` fold into a button. */
function showListing(rows, language, isShown = () => true) {
  const list = element("div", language === "IR" ? "wrapped" : "");
  const fill = (run) => {
    const fragment = document.createDocumentFragment();
    for (const row of run) fragment.append(codeRow(row, language));
    return fragment;
  };
  for (let start = 0, end = 0; start < rows.length; start = end) {
    while (end < rows.length && isShown(end) === isShown(start)) end++;
    const run = rows.slice(start, end);
    if (isShown(start) || run.length <= CONTEXT) {
      list.append(fill(run));
    } else {
      const fold = element("button", "fold", `${run.length} unchanged lines`);
      fold.onclick = () => fold.replaceWith(fill(run));
      list.append(fold);
    }
  }
  byId("code").replaceChildren(list);
  byId("code").scrollTo(0, 0);
  return rows;
}

function showItems(items, key, current, describe) {
  const nodes = items.flatMap((item, i) => {
    const node = button(describe(item), { [key]: item.name }, item === current);
    node.title = item.name;
    return item.group === items[i - 1]?.group ? [node] : [element("div", "", item.group), node];
  });
  byId("items").replaceChildren(...nodes);
  byId("items").querySelector("[aria-current]").scrollIntoView({ block: "nearest" });
}

function tallies(rows, marks, label) {
  return [...marks].flatMap((mark) => {
    const count = rows.filter((row) => row[0] === mark).length;
    return count ? [element("span", MARKS[mark], label(mark, count))] : [];
  });
}

// Views. Each returns the rows that it shows.

function showPasses(target, now) {
  const order = ["whole function", "forward", "backward"];
  const passes = target.passes
    .map((x) => ({ ...x, group: x.name.includes(".") ? x.name.split(".")[0] : order[0] }))
    .sort((a, b) => order.indexOf(a.group) - order.indexOf(b.group));
  const pass = pick(passes, now.pass);
  showItems(passes, "pass", pass, (x) => {
    const counts = tallies(data.listings[x.listing], "+-", (mark, count) => mark + count);
    const isIdle = x.parent && data.listings[x.listing].every(([mark]) => mark === " ");
    return [element("span", isIdle ? "dim" : "", x.name.split(".").at(-1)), ...counts];
  });
  const rows = data.listings[pass.listing];
  const mode = pass.parent && now.mode !== "Result" ? "Difference" : "Result";
  const counts = tallies(rows, "+-~>", (mark, count) => `${count} ${MARKS[mark]}`);
  const about = pass.parent ? `${counts.length ? "" : "no change "}from ${pass.parent}` : "";
  const modes = pass.parent ? ["Difference", "Result"] : ["Result"];
  byId("tools").replaceChildren(
    element("nav", "switch", ...choices("mode", modes, mode)),
    ...counts,
    element("span", "dim", about),
  );
  if (mode === "Result" || !counts.length) {
    const kept = rows.filter(([mark]) => mark !== "-");
    return showListing(kept.map(([, text, id]) => [" ", text, id]), "IR");
  }
  const around = (i) => rows.slice(Math.max(i - CONTEXT, 0), i + CONTEXT + 1);
  const isShown = (i) => rows[i][2] === Number(now.line) || around(i).some(([x]) => x !== " ");
  return showListing(rows, "IR", isShown);
}

const factClass = (name, value) => (["spills", "compiles"].includes(name) && value !== "none" ? "alarm" : "");

function showKernels(target, now) {
  const kernels = target.kernels;
  const kernel = kernels.find((x) => x.name === now.kernel) ?? kernels.find((x) => x.facts.programs) ?? kernels[0];
  const uses = (x) => data.listings[Object.values(x.code)[0]].some((row) => row[2] === Number(now.line));
  showItems(kernels, "kernel", kernel, (x) => [
    element("span", "", x.name.replace(`${x.group} `, "")),
    element("span", "moved", uses(x) ? "●" : ""),
  ]);
  const languages = Object.keys(kernel.code);
  const language = languages.includes(now.language) ? now.language : languages[0];
  const facts = Object.entries(kernel.facts).map(([name, value]) =>
    element("span", factClass(name, value), element("span", "dim", `${name} `), value),
  );
  // The first two, the source and the kernel IR, are always the kernel's own.
  if (languages.indexOf(language) > 1 && (kernel.compiledAs ?? kernel.name) !== kernel.name) {
    facts.push(element("span", "dim", `shown as compiled for ${kernel.compiledAs}, which differs only in names`));
  }
  byId("tools").replaceChildren(element("nav", "switch", ...choices("language", languages, language)), ...facts);
  return showListing(data.listings[kernel.code[language]], language);
}

function addKernelTable(article, target) {
  const kernels = target.kernels.filter((x) => x.facts.programs);
  if (!kernels.length) return;
  const names = [...new Set(kernels.flatMap((x) => Object.keys(x.facts)))];
  const table = element("table", "", element("tr", "", element("th"), ...names.map((x) => element("th", "number", x))));
  for (const { name, facts } of kernels) {
    const cells = names.map((x) => element("td", `number ${factClass(x, facts[x])}`, facts[x] ?? ""));
    table.append(element("tr", "", element("td", "", button(name, { view: "Kernels", kernel: name })), ...cells));
  }
  article.append(element("h2", "", "Kernels"), table);
}

function showSource() {
  for (const file of data.files) {
    byId("source").append(element("div", "file", file.name));
    file.lines.forEach(([number, text, id], i) => {
      const isAfterGap = i && file.lines[i - 1][0] !== number - 1;
      const parts = [element("span", "gutter", number), highlight(text, "Python"), element("span", "count")];
      const row = element("div", isAfterGap ? "row gap" : "row", ...parts);
      row.dataset.line = id;
      byId("source").append(row);
    });
  }
}

// The link between the source and everything else

function flag(className, nodes) {
  for (const node of all(`.${className}`)) node.classList.remove(className);
  for (const node of nodes) node.classList.add(className);
}

const linked = (id, within = "") => (Number(id) ? all(`${within} [data-line="${Number(id)}"]`) : []);

function reveal(pane, id) {
  const [rows, box] = [linked(id, `#${pane}`), byId(pane).getBoundingClientRect()];
  const top = (row) => row.getBoundingClientRect().top - box.top;
  if (rows.length && !rows.some((row) => top(row) >= 0 && top(row) < box.height - 19)) {
    byId(pane).scrollTop += top(rows[0]) - box.height / 3;
  }
}

function countRows(rows) {
  const counts = new Map();
  for (const [mark, , id] of rows) if (mark !== "-") counts.set(id, (counts.get(id) ?? 0) + 1);
  for (const node of all("#source .count")) {
    node.textContent = counts.get(Number(node.parentNode.dataset.line)) ?? "";
    node.title = node.textContent && `${node.textContent} lines of this listing come from here`;
  }
}

let shown;
function render() {
  const now = state();
  const target = pick(data.targets, now.target);
  const views = ["Summary", "Passes", ...(target.kernels.length ? ["Kernels"] : [])];
  const view = views.includes(now.view) ? now.view : views[0];
  byId("targets").replaceChildren(...choices("target", data.targets.map((x) => x.name), target.name));
  byId("views").replaceChildren(...choices("view", views, view));
  for (const x of all("article")) x.hidden = view !== "Summary" || x.dataset.target !== target.name;
  byId("browser").hidden = view === "Summary";

  const { scrollLeft, scrollTop } = byId("code");
  countRows({ Passes: showPasses, Kernels: showKernels }[view]?.(target, now) ?? []);
  const listing = JSON.stringify({ ...now, line: 0 });
  if (listing === shown) byId("code").scrollTo(scrollLeft, scrollTop);
  shown = listing;
  flag("chosen", linked(now.line));
  reveal("source", now.line);
  reveal("code", now.line);
}

document.addEventListener("click", (event) => {
  const id = event.target.closest("[data-line]")?.dataset.line;
  if (!Number(id) || !getSelection().isCollapsed) return;
  go({ line: id === state().line ? "" : id });
});
document.addEventListener("mouseover", ({ target }) => {
  flag("near", linked(target.closest("[data-line]")?.dataset.line));
  const isValue = target.matches("#code .value") && target.textContent.startsWith("%");
  flag("same", isValue ? all("#code .value").filter((x) => x.textContent === target.textContent) : []);
});
document.addEventListener("keydown", (event) => {
  const step = { j: 1, k: -1 }[event.key];
  const items = byId("browser").hidden ? [] : all("#items button");
  if (step) items[items.findIndex((x) => x.hasAttribute("aria-current")) + step]?.click();
});
byId("theme").onclick = () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
};
addEventListener("hashchange", render);

showSource();
for (const article of all("article")) addKernelTable(article, pick(data.targets, article.dataset.target));
render();
