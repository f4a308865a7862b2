"""The callbacks for the Hugging Face Trainer, and the packages that they build on. A step is an optimizer step."""

from ..finding import import_framework

transformers = import_framework("transformers")
torch = import_framework("torch")
safetensors = import_framework("safetensors.torch")
