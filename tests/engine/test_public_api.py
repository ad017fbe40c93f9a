"""What programs may rely on. A name may be added here, and never removed."""

import inspect

import headrace
import headrace.plugin


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


def test_the_package():
    assert headrace.__all__ == ["JobError", "load"]
    assert (
        parameters(headrace.load)
        == "manifest rows_per_step rank world_size seed epochs shuffle split prefetch plugins steps"
    )


def test_the_plugin_names():
    names = "Augmenter Converter Generation Kind Objective Scorer Source Settings Drop Invalid Notes"
    names += " Origin Piece SourceContext Tokenized View Guess Peek Remedy"
    assert set(names.split()) <= set(headrace.plugin.__all__) & set(vars(headrace.plugin))


def test_the_flows():
    from headrace.flows import pipeline

    assert {name: parameters(getattr(pipeline, name).fn) for name in pipeline.__all__} == {
        "prepare": "job store overrides workers",
        "train": "job manifest store overrides",
        "pipeline": "job store overrides workers train_deployment",
        "evaluate": "job model store overrides workers",
    }
