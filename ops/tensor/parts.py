from .kitchen import have_one_form, parts_of  # noqa: F401
