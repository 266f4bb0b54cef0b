"""Every built-in, by its import path. The engine reaches the kits and the tools only this way.

To take a kit out, delete its folder and its lines here.
"""

from pkgutil import resolve_name
from typing import Any

BUILT_IN = {
    "data": {
        "table": "trainer.core.kits.tables.data.data:TableData",
        "arrays": "trainer.core.engine.data.arrays:ArrayData",
        "text": "trainer.core.kits.language.data.text:TextData",
        "chat": "trainer.core.kits.language.data.chat:ChatData",
        "images": "trainer.core.kits.vision.images:ImageData",
        "examples": "trainer.core.engine.data.examples:ExampleData",
        "tokens": "trainer.core.kits.language.data.tokens:TokenData",
        "mixture": "trainer.core.engine.data.mixture:Mixture",
        "prompts": "trainer.core.kits.language.data.prompts:PromptData",
        "records": "trainer.core.kits.pytorch.records:RecordData",
        "stream": "trainer.core.engine.data.stream:StreamData",
    },
    "model": {
        "mlp": "trainer.core.kits.supervised.mlp:MLP",
        "cnn": "trainer.core.kits.vision.cnn:CNN",
        "tabular": "trainer.core.kits.tables.tabular:Tabular",
        "resnet": "trainer.core.kits.vision.resnet:ResNet",
        "deepfm": "trainer.core.kits.tables.deepfm:DeepFM",
        "gpt": "trainer.core.kits.language.models.gpt:GPT",
        "llama": "trainer.core.kits.language.models.llama:Llama",
        "transformers": "trainer.core.kits.pytorch.transformers:Transformers",
    },
    "task": {
        "classification": "trainer.core.kits.supervised.classification:Classification",
        "regression": "trainer.core.kits.supervised.regression:Regression",
        "language": "trainer.core.kits.language.tasks.language:Language",
        "dpo": "trainer.core.kits.language.tasks.dpo:DPO",
        "grpo": "trainer.core.kits.language.tasks.grpo:GRPO",
        "model_loss": "trainer.core.kits.pytorch.model_loss:ModelLoss",
        "dqn": "trainer.core.kits.rl.dqn:DQN",
    },
    "hook": {"samples": "trainer.core.kits.language.tasks.sampling:samples"},
    "score": {
        "choices": "trainer.core.kits.language.scores:Choices",
        "answers": "trainer.core.kits.language.scores:Answers",
    },
    "augment": {
        "crop": "trainer.core.kits.vision.augment:crop",
        "flip": "trainer.core.kits.vision.augment:flip",
        "mixup": "trainer.core.kits.vision.augment:mixup",
        "cutmix": "trainer.core.kits.vision.augment:cutmix",
        "resized_crop": "trainer.core.kits.vision.augment:resized_crop",
        "color_jitter": "trainer.core.kits.vision.colors:color_jitter",
    },
}

# What else a kit or a tool does for the rest. No recipe names these.
PARTS = {
    "adapter": {"pytorch": "trainer.core.kits.pytorch.adapter:TorchAdapter"},
    "proof": {"pytorch": "trainer.core.kits.pytorch.proof:check_model"},
    "draft": {
        "table": "trainer.core.kits.tables.draft:draft_table",
        "chat": "trainer.core.kits.language.draft:draft_chat",
        "images": "trainer.core.kits.pytorch.draft:draft_images",
        "records": "trainer.core.kits.pytorch.draft:draft_records",
    },
    "misfits": {  # The first that answers decides.
        "text": "trainer.core.kits.language.data.misfits:misfits",
        "records": "trainer.core.kits.pytorch.records:misfits",
        "table": "trainer.core.kits.tables.data.misfits:misfits",
        "images": "trainer.core.kits.vision.misfits:misfits",
    },
    "meaning": {  # Here too.
        "records": "trainer.core.kits.pytorch.records:meaning",
        "text": "trainer.core.kits.language.data.misfits:meaning",
        "table": "trainer.core.kits.tables.data.misfits:meaning",
    },
    "tokenizer": {
        "identity": "trainer.core.kits.language.data.tokenizer:identity",
        "read": "trainer.core.kits.language.data.declared:read_tokenizer",
    },
    "tracker": {
        "follow": "trainer.core.tools.trackers.following:following",
        "mlflow": "trainer.core.tools.trackers.mlflow:MLflow",
        "wandb": "trainer.core.tools.trackers.wandb:WandB",
    },
    "store": {"bucket": "trainer.core.tools.buckets.store:BucketStore"},
}


def built_in(table: str, name: str) -> Any:
    return resolve_name(PARTS[table][name])
