"""What the program says that it takes."""

import functools
import re

from support import turnout


@functools.cache
def help_of(verb):
    return turnout(verb, {}, "--help").stdout


def verbs():
    listing = re.split(r"(?i)subcommands:", help_of("--help"))[1]
    return re.findall(r"^  (\w+)", listing, re.MULTILINE)


def options_of(verb):
    """Its own, without the settings."""
    own = help_of(verb).partition("Settings, as")[0]
    return set(re.findall(r"(?<![\w-])--([\w-]+)", own))


def takes_settings(verb):
    return "Settings, as" in help_of(verb)


def setting_names():
    return re.findall(r"^  --([\w.]+)", help_of("train").partition("Settings, as")[2], re.MULTILINE)
