from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from launcher.errors import ConfigError
from launcher.yaml_edit import Document, Resolver, UnresolvedError, document, edit, escape, load_yaml

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 100))
REFUSED = {
    "tab": ("a:\n\tb: 1\n", ":2: .*not tabs"),
    "unclosed": ("a: [1\nb: 2\n", ":2: this is not valid YAML"),
    "repeated": ("a: 1\nb: 2\na: 3\n", ":3: a is also set on line 1"),
    "two documents": ("a: 1\n---\nb: 2\n", ":3: a second YAML document"),
    "control": ("a: 1\nb: \x07\n", ":2: .*control character"),
    "cycle": ("a: &x [*x]\n", r":1: \*x names no finished"),
    "template": ("a: {{ name }}\n", ":1: a key cannot be"),
    "deep": ("[" * 70 + "]" * 70, ":1: values are nested more than 64"),
    "very deep": ("[" * 100_000, ":1: .*nest"),
    "deep by aliases": (ALIAS_CHAIN, "nested more than 64"),
    "bomb": (BOMB, "more than 250,000 values"),
    "long text repeated": (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]", "more than 250,000 values"),
    "bad number": ("a: !!int x\n", ":1: 'x' is no int"),
}


@pytest.fixture(params=[yaml.SafeLoader, document.Loader], ids=["python", "default"])
def either_parser(request, monkeypatch):
    monkeypatch.setattr(document, "Loader", request.param)


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_a_bad_file_is_refused_with_its_line(tmp_path, either_parser, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_yaml(tmp_path / "job.yaml")


def test_both_parsers_mark_the_same_places(either_parser):
    edited = edit(Document("名: 😀 # 注\r\nb:\r\n- 1\r\n", "job.yaml"), {("名",): 1, ("b", 1): 2})
    assert edited.text == "名: 1 # 注\r\nb:\r\n- 1\r\n- 2\r\n"


def test_scalars_are_read_as_hydra_reads_them():
    text = "a: 1e-6\nb: '1e-6'\nc: 2024-01-01\nd: 100,0,0\ne: True\nf:\ng: {<<: [{x: 1}, {x: 2, y: 2}], y: 3}\n"
    assert Document(text, "job.yaml").data == OmegaConf.to_container(OmegaConf.create(text))


@given(st.lists(st.sampled_from([*"[]{}:-?,#|>'\"!\n\t a1", ": ", "&a ", "*a", "<<", "!!int ", "---"])).map("".join))
def test_any_text_is_edited_or_refused_clearly(text):
    try:
        edited = edit(Document(text, "job.yaml"), {("a", "b"): 5})
    except ConfigError as error:
        assert str(error).startswith("job.yaml:")
    else:
        assert edited.data["a"]["b"] == 5


@pytest.mark.parametrize(
    "value",
    [
        "${n}",
        "${list.1.name}/${n}",
        "${list[1].name}",
        "${whole.inner.up}",
        "${whole}",
        "${map.${which}.up}",
        "${oc.env:GIVEN}/x",
        "${oc.env:NOT_GIVEN,/tmp/${n}}",
        "${oc.env:NOT_GIVEN,'a, b'}",
        "${oc.env:NOT_GIVEN,4}",
        "${oc.select:nothing.here,4}",
        "${oc.select:n,4}",
        r"\${n} \\${n} a\b",
        "${ escaped }",
    ],
)
def test_interpolation_agrees_with_omegaconf(monkeypatch, value):
    monkeypatch.setenv("GIVEN", "${n}")
    data = {
        "n": 3,
        "list": [0, {"name": "${.other}", "other": "b"}],
        "map": {"inner": {"up": "${..top}"}, "top": True},
        "whole": "${map}",
        "which": "inner",
        "escaped": r"\${n}",
        "value": value,
    }
    expected = OmegaConf.to_container(OmegaConf.create(data), resolve=True)["value"]
    assert Resolver(data, Path("/job"), {"GIVEN": "${n}"}).get(("value",)) == expected


@given(st.lists(st.sampled_from(["${", "}", "\\", "a", "$", " "])).map("".join))
def test_escaped_text_reads_back(text):
    assert OmegaConf.create({"a": escape(text)}).a == text
    assert Resolver({"a": escape(text)}, Path("/job"), {}).get(("a",)) == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": "${b}", "b": "${a}"}, "refers to itself"),
        ({"a": {"b": "${a}"}}, "refers to itself"),
        ({"a": "${a.b}"}, "refers to itself"),
        ({"a": "${" * 500 + "a" + "}" * 500}, "128 deep"),
        ({"a": "${now:%H}"}, "only the trainer"),
        ({"a": "${b}"}, "names no key"),
        ({"a": "${b"}, "never closed"),
        ({"a": "${oc.env:NOTHING}"}, "NOTHING is not set"),
        ({"a": "${k30}", "k0": "x" * 9999} | {f"k{n + 1}": f"${{k{n}}}${{k{n}}}" for n in range(30)}, "the limit"),
    ],
)
def test_what_cannot_be_resolved_says_why(data, message):
    with pytest.raises(UnresolvedError, match=message):
        Resolver(data, Path("/job"), {}).get(("a",))
