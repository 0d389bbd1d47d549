from ..checkpoint import float_values as float_values
