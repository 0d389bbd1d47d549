from ..files.config import CONFIG_KEY as CONFIG_KEY
