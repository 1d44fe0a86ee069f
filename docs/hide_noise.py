"""An extension of Griffe, which reads the docstrings for the reference."""

import griffe


class HideNoise(griffe.Extension):
    """Leaves out special methods, and attributes that only repeat an argument of `__init__`."""

    def on_class_members(self, *, cls, **_):
        arguments = cls["__init__"].parameters if "__init__" in cls.members else ()
        for name, member in list(cls.members.items()):
            is_copy = name in arguments and member.labels == {"instance-attribute"}
            if (is_copy and not member.docstring) or (member.is_special and name != "__init__"):
                del cls[name]
