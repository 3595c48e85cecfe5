// Builds the page from nodes. A string among a node's children is always text, never markup.

export const byId = (id) => document.getElementById(id);

// Leaves out null, undefined, false and "", so that `condition && node` can stand among children.
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of present(children)) node.append(child);
  return node;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Makes the parent's children like these nodes, changing only what differs, so that focus, selected text and open
// folds outlive an update. Elements with different data-key attributes never stand in for each other.
export function patch(parent, ...children) {
  const wanted = present(children);
  const existing = [...parent.childNodes];
  for (const surplus of existing.slice(wanted.length)) surplus.remove();
  wanted.forEach((node, index) => {
    const old = existing[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName || old.dataset?.key !== node.dataset?.key) old.replaceWith(node);
    else if (!old.isEqualNode(node)) update(old, node);
  });
}

function update(old, node) {
  if (old instanceof Text) {
    if (node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...node.childNodes]);
}

// Shows the children in the box, or hides it if there are none.
export function notify(box, ...children) {
  const wanted = present(children);
  patch(box, wanted.map((child) => (child instanceof Node ? child : new Text(child))));
  box.hidden = wanted.length === 0;
}

// patch() does not carry listeners over, so the container listens for its buttons that have a data-action.
export function onAction(container, actions) {
  container.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-action]:not([aria-disabled])");
    if (button) actions[button.dataset.action](button.closest("[data-key]").dataset.key, button);
  });
}

export function onSubmit(form, handle) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}

// Keeps the box scrolled to its end as it or its content changes size, unless the reader has scrolled up.
// Returns a function that takes it back there.
export function followEnd(box) {
  let following = true;
  let top = 0;
  const resume = () => {
    following = true;
    box.scrollTop = box.scrollHeight;
    top = box.scrollTop;
  };
  const note = () => {
    following = box.scrollHeight - box.scrollTop - box.clientHeight < 4 || (following && box.scrollTop >= top);
    top = box.scrollTop;
  };
  box.addEventListener("scroll", note);
  box.addEventListener("click", ({ target }) => {
    // A finished fold is read from its start.
    if (target.closest("summary") && !target.closest("[aria-busy]")) following = false;
  });
  const observer = new ResizeObserver(() => following && resume());
  observer.observe(box);
  observer.observe(box.firstElementChild);
  return resume;
}

export const badge = (text, tone = "") => html("span", { class: `badge ${tone}` }, text);

export function stateBadge(state) {
  if (state === "loaded") return badge("Loaded", "good");
  if (state === "unloaded") return badge("Not loaded");
  return badge(state[0].toUpperCase() + state.slice(1), "busy");
}
