"""Made-up credentials, put together here so that no scanner takes this repository for a leak."""

import base64
import hashlib


def noise(seed, length):
    """Letters and digits that look generated, and differ for each seed."""
    return "".join(filter(str.isalnum, base64.b64encode(hashlib.shake_128(seed.encode()).digest(length * 2)).decode()))[
        :length
    ]


TOKEN = "ghp" + "_" + noise("github", 36)
VENDOR_TOKENS = [
    TOKEN,
    "sk" + "-proj-" + noise("openai", 48),
    "sk" + "-" + hashlib.md5(b"deepseek").hexdigest(),
    "AKIA" + noise("aws", 16).upper(),
    "gsk" + "_" + noise("groq", 52),
    "xox" + "b-1234567890-" + noise("slack", 24),
    "sk" + "_live_" + noise("stripe", 24),
]
PASSWORD = "Tr0ub4dor&3-in!the#sky"
JWT = ".".join(["eyJ" + noise("header", 20), "eyJ" + noise("claims", 40), noise("signature", 43)])
PRIVATE_KEY = "\n".join(
    [
        "-----BEGIN RSA PRIVATE" + " KEY-----",
        *(noise(f"key {n}", 64) for n in range(4)),
        "-----END RSA PRIVATE KEY-----\n",
    ]
)
