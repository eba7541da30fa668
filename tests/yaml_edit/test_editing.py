import copy
import difflib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf._utils import get_yaml_loader

from launcher.errors import ConfigError
from launcher.yaml_edit import Document, edit, find, flatten, locate, lookup, parse_value

SAMPLE = """\
# 训练配置 😀
base: &base
  lr: 1e-6   # 学习率
  name: 'base'
  empty:   # 空
actor:
  <<: *base
  name: "actor"
  nnodes: &nodes 2
critic: {name: critic, nnodes: 1, sizes: [4, 8 , 16], inner: { name: x }}
ref:
  nnodes: *nodes
  path: ${hydra:runtime.cwd}/ckpt # 路径
instances:
- name: first
  kwargs: { }
-   name: second
    flags:
      - true
      -
last: end"""
TRICKY = ["|", "&a", "*a", "#", " # b", ": ", "\n", "\r\n", "'", '"', "\\", "${a}", "权重", ",", "]", "}", "- ", " "]
TRICKY += ["1e-6", "no", "null", "007", "2024-01-01", "\u2028", "\x85", "\t", "a", "...", "---", "=", "<<", "?", "%"]
texts = st.lists(st.sampled_from(TRICKY), max_size=4).map("".join) | st.text(max_size=12)
scalars = texts | st.integers() | st.booleans() | st.none() | st.floats(allow_nan=False)
values = scalars | st.lists(scalars, max_size=3) | st.dictionaries(texts, scalars, max_size=2)


def change(text, path, value):
    document = Document(text, "job.yaml")
    return edit(document, {locate(document.data, path): value}).text


def hydra_reads(text):
    return yaml.load(text, get_yaml_loader())


@given(st.sampled_from(sorted(flatten(yaml.safe_load(SAMPLE)))), values, st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_setting_one_key_changes_one_line(path, value, newline, bom):
    before = "\ufeff" * bom + SAMPLE.replace("\n", newline)
    after = change(before, path, value)

    lines = [line for line in difflib.ndiff(before.split(newline), after.split(newline)) if line[0] in "+-"]
    assert [line[0] for line in lines] in ([], ["+"], ["-", "+"], ["+", "-"])
    assert all(comment in after for comment in ("# 训练配置 😀", "   # 学习率", "   # 空", " # 路径"))
    keys = locate(yaml.safe_load(SAMPLE), path)
    followers = {"base.lr": "actor.lr", "base.empty": "actor.empty", "actor.nnodes": "ref.nnodes"}
    expected = hydra_reads(SAMPLE)
    for *parents, key in [keys] + ([followers[path].split(".")] if path in followers else []):
        lookup(expected, parents)[key] = value
    assert hydra_reads(after) == expected
    assert lookup(yaml.safe_load(after), keys) == value


names = st.sampled_from(["a", "b", "name", "名"])
trees = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner), max_leaves=8)


@given(
    st.dictionaries(names, trees, min_size=1),
    values,
    st.sampled_from([None, True, False]),
    st.sampled_from([None, "|", ">", "'"]),
    st.data(),
)
def test_any_value_in_any_style_can_be_set_or_added(tree, value, flow, style, data):
    text = yaml.safe_dump(tree, default_flow_style=flow, default_style=style, allow_unicode=True, width=30)
    expected = parent = copy.deepcopy(hydra_reads(text))
    if "&id" in text:
        return
    keys = []
    while True:
        key = data.draw(st.sampled_from([*parent, "new"] if isinstance(parent, dict) else range(len(parent) + 1)))
        keys.append(key)
        if not isinstance(lookup(parent, [key]), dict | list) or data.draw(st.booleans()):
            break
        parent = parent[key]
    parent[key if isinstance(parent, dict) else slice(key, key + 1)] = value if isinstance(parent, dict) else [value]

    assert hydra_reads(edit(Document(text, "job.yaml"), {tuple(keys): value}).text) == expected


@pytest.mark.parametrize(
    ("before", "path", "after"),
    [
        ("", "a.b", "a: {b: 5}\n"),
        ("# only a comment", "a", "# only a comment\na: 5\n"),
        ("a: 1 # one\r\n# end\r\n", "b.c", "a: 1 # one\r\nb: {c: 5}\r\n# end\r\n"),
        ("a: # none\nb: 1\n", "a.c", "a: {c: 5} # none\nb: 1\n"),
        ("a: {b, c: }\n", "a.b", "a: {b: 5, c: }\n"),
        ("a: | # why\n  text\n\n# next\nb: 1\n", "a", "a: 5 # why\n\n# next\nb: 1\n"),
        ("a: &x # why\n- 1\n- 2\nb: *x\n", "a", "a: &x 5 # why\nb: *x\n"),
        ("a:\n- 1\nb: 2\n", "a.1", "a:\n- 1\n- 5\nb: 2\n"),
        ("a: |\n  text", "b", "b: 5\na: |\n  text"),
        ("a: &x {b: 1, c: 2}\nd: *x\n", "d.b", "a: &x {b: 1, c: 2}\nd: {<<: *x, b: 5}\n"),
        ("a: &x [1, 2]\nd: *x\n", "d.0", "a: &x [1, 2]\nd: [5, 2]\n"),
        ("a.b: 1\na: {c: 2}\n", "a.b", "a.b: 5\na: {c: 2}\n"),
        ("- &x\n  a: 1\n", "0.b", "- &x\n  a: 1\n  b: 5\n"),
    ],
)
def test_edits_keep_the_files_own_shape(before, path, after):
    assert change(before, path, 5) == after


def test_all_matches_change_without_splitting_an_alias():
    document = Document("a: &x {lr: 1}\nb: *x\nc: {lr: 3}\n", "job.yaml")
    edited = edit(document, dict.fromkeys(find(document, "lr", every=True), 2))
    assert edited.text == "a: &x {lr: 2}\nb: *x\nc: {lr: 2}\n"


@pytest.mark.parametrize(
    ("typed", "written"),
    [
        ("1e-6", "1e-6"),
        ("True", "True"),
        ("null", "null"),
        ("no", '"no"'),
        ("007", '"007"'),
        ("", '""'),
        ("'12'", '"12"'),
        ("[1, a]", "[1, a]"),
        ("{name}", '"{name}"'),
        ("[a] # [b]", '"[a] # [b]"'),
        ("a: b", '"a: b"'),
        ("${a.b}/c", "${a.b}/c"),
        ("http://host:80", "http://host:80"),
    ],
)
def test_a_typed_value_is_text_unless_it_is_plainly_something_else(typed, written):
    assert change("key: old\n", "key", parse_value(typed)) == f"key: {written}\n"


def test_a_number_typed_over_quoted_text_stays_text():
    assert change("version: '0.11'\n", "version", parse_value("0.20")) == "version: '0.20'\n"


@pytest.mark.parametrize(
    ("text", "path", "message"),
    [
        ("a: 1\n", "a.b", "a is a single value"),
        ("a: [1]\n", "a.3", "a is a list of 1"),
        ("a: [1]\n", "a.b", "a is a list of 1"),
        ("a: {b: &x 1}\nc: *x\n", "a", "cannot set a"),
    ],
)
def test_an_impossible_edit_is_refused(text, path, message):
    with pytest.raises(ConfigError, match=f"job.yaml:1: {message}"):
        change(text, path, 5)


def test_every_value_of_real_job_files_changes_one_line(shared):
    for file in (shared / "data/aura-configs").iterdir():
        document = Document.read(file)
        assert document.data == hydra_reads(document.text)
        for path in flatten(document.data):
            after = edit(document, {locate(document.data, path): "a | b # c"}).text
            pairs = zip(document.text.splitlines(), after.splitlines(), strict=True)
            assert sum(old != new for old, new in pairs) == 1
