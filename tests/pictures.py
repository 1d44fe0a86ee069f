"""Makes images, and measures those in a request to Anthropic."""

import base64
import io
import json
import re

from PIL import Image

Image.init()  # Now, since some tests hide Pillow from the product.


def picture(width, height, format="png", mode="RGB", color="red", **options):
    Image.new(mode, (width, height), color).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def images_in(value):
    found = re.findall(r'"data": "([^"]+)"', json.dumps(value))
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in found]


def sizes_in(value):
    return [image.size for image in images_in(value)]
