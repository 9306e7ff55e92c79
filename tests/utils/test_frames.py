"""Reading the variables of the user's functions."""

import sys
import weakref

from lightning_nanwatch.utils.frames import variables_of


class Large:
    pass


def names_of_caller():
    return set(variables_of(sys._getframe(1)))


def test_a_functions_variables_are_read_and_not_kept():
    large = Large()
    assert names_of_caller() == {"large"}
    gone = weakref.ref(large)
    assert "gone" in names_of_caller()
    del large
    assert gone() is None


def test_a_dict_from_locals_stays_as_the_function_left_it():
    def train(rate, secret):
        config = locals()
        del config["secret"]
        rate = rate / 2
        names_of_caller()
        return config

    assert train(1.0, "key") == {"rate": 1.0}


def test_a_function_that_has_let_go_of_its_locals_is_read():
    def train(rate):
        config = dict(locals())
        return config, names_of_caller()

    assert train(1.0) == ({"rate": 1.0}, {"rate", "config"})


def test_a_generator_and_a_scripts_top_level_are_read():
    def steps(rate):
        yield names_of_caller()

    assert next(steps(1.0)) == {"rate"}
    script = {"names_of_caller": names_of_caller}
    exec("rate = 1.0\nnames = names_of_caller()", script)
    assert script["rate"] == 1.0
    assert "rate" in script["names"]
