"""An endpoint with OpenAI's `images/edits`. Each answer costs money, so it is kept before anything else is done."""

import base64
import io
import math
import re
from dataclasses import dataclass

from PIL import Image, ImageOps

from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.models.endpoint import Endpoint, MultipartForm
from ctxagent.models.errors import Rejected, WindowExceeded
from ctxagent.store.images import open_picture

_SIZES = ((1024, 1024), (1536, 1024), (1024, 1536))
_DECLINED = re.compile(r"safety system|moderation|content.?policy", re.IGNORECASE)
_DECLINED_MARK = b"declined"


@dataclass(frozen=True)
class Editor:
    """`options` are further fields of the request."""

    endpoint: Endpoint
    options: dict[str, str]

    async def edit(self, picture: Image.Image, prompt: str) -> tuple[Image.Image, Image.Image] | None:
        """Before and after, of one size. None if the endpoint declines this image or this edit.

        The image goes padded to the nearest standard size, since any other shape would come back cropped or stretched.
        """
        size = min(_SIZES, key=lambda size: abs(math.log(size[0] / size[1] * picture.height / picture.width)))
        fitted, sent = ImageOps.contain(picture, size, Image.Resampling.LANCZOS), Image.new("RGB", size, "grey")
        sent.paste(fitted)
        if (answer := await self._request(sent, prompt)) is None:
            return None
        before = fitted if fitted.width < picture.width else picture
        box = 0, 0, fitted.width * answer.width / size[0], fitted.height * answer.height / size[1]
        return before, answer.resize(before.size, Image.Resampling.LANCZOS, box)

    async def _request(self, picture: Image.Image, prompt: str) -> Image.Image | None:
        fields = {"model": self.endpoint.config.name or "", "prompt": prompt, "size": "{}x{}".format(*picture.size)}
        fields |= self.options
        # By its pixels: another release of Pillow may write other bytes.
        kept = state_dir("edits") / digest(ascii(sorted(fields.items())).encode() + picture.tobytes())
        if not kept.exists():
            write_atomically(
                kept, await self._send(MultipartForm(fields, {"image": ("image.png", png(picture), "image/png")}))
            )
        try:
            return None if (data := kept.read_bytes()) == _DECLINED_MARK else open_picture(data, "Its answer")
        except InputError as error:
            kept.unlink(missing_ok=True)
            raise ModelError(f"{self.endpoint.name} sent no usable image. {str(error).partition('. ')[0]}.") from None

    async def _send(self, form: MultipartForm) -> bytes:
        try:
            return base64.b64decode((await self.endpoint.request("images/edits", form))["data"][0]["b64_json"])
        except WindowExceeded:
            raise ModelError(f"{self.endpoint.name} refused the request as too large. Raise its limit.") from None
        except ModelError as error:
            if isinstance(error, Rejected) and error.status == 400 and _DECLINED.search(error.said):
                return _DECLINED_MARK
            raise ModelError(str(error).replace("--base-url", "the URL in --editor")) from None
        except (LookupError, TypeError, ValueError):
            raise ModelError(
                f"{self.endpoint.name} sent no `b64_json` image. Check --editor. If that server answers with links, "
                "add `--edit-option response_format=b64_json`."
            ) from None


def png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "png", compress_level=3)
    return file.getvalue()
