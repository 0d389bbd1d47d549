"""Gives a file's name to a loader through a link, as other packs' selector nodes do."""


class ProbeSelector:
    RETURN_TYPES = ("*",)
    FUNCTION = "select"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": ("STRING", {})}}

    def select(self, name):
        return (name,)


NODE_CLASS_MAPPINGS = {"ProbeSelector": ProbeSelector}
