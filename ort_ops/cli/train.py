"""`ort-ops train`"""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from ort_ops import callbacks, optim
from ort_ops.api import add_head
from ort_ops.cli import resuming, shared
from ort_ops.cli.shared import SEVERAL, given
from ort_ops.data.data_file import DataFile
from ort_ops.data.images import ImageFolder
from ort_ops.data.text import TextData, is_text_file
from ort_ops.errors import Error, InputError
from ort_ops.passes.model.head import POOLINGS
from ort_ops.step import losses
from ort_ops.step.optimisers.chain import NAMED, Chain
from ort_ops.trainer import checkpoint, history, scores
from ort_ops.trainer.command import CommandTrainer
from ort_ops.trainer.trainer import USUAL_BATCH_SIZE

_STEPS_WORTH_SAVING = 100  # after an earlier error, a checkpoint would only be in the way of the next try
_IMAGE_OPTIONS = ("mean", "std", "channels", "augment")
_SCHEDULES = {"cosine": optim.Cosine, "linear": optim.Linear}


def add_to(commands: Any) -> None:
    parser = shared.command(
        commands, "train", "train a model on an .npz, CSV, Parquet or JSON Lines file, or a folder of images", run
    )
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--loss", required=True, metavar="NAME", help=f"{', '.join(losses.NAMED)}, or none")
    shared.add_destination(parser)
    add = parser.add_argument
    add("--epochs", type=int, default=1, metavar="N", help="(default: 1)")
    add(
        "--batch-size",
        type=int,
        default=USUAL_BATCH_SIZE,
        metavar="N",
        help="(default: 32, and 8 for a language model)",
    )
    add("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    shared.add_execution(parser)
    add(
        "--merge",
        action=argparse.BooleanOptionalAction,
        help="adapters into the model (default: unless they round away)",
    )
    add("--distributed", action="store_const", const=True, help="under mpiexec or srun, train one model")
    add("--sharded", action="store_const", const="sharded", dest="distributed", help="and divide the optimiser's state")
    add("--quiet", action="store_true", help="print only warnings and errors")

    add = parser.add_argument_group("data").add_argument
    add("--target", action="append", metavar="COLUMN", help="repeat it for several (default: target)")
    add("--ignore", **SEVERAL, default=[], metavar="COLUMN", help="columns that are no inputs")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', for a CSV that does not make it clear")
    add("--comments", action=argparse.BooleanOptionalAction, help="whether a CSV's lines that start with # are no data")
    add("--labels", **SEVERAL, metavar="NAME", help="the classes in order (default: text labels, sorted)")
    add("--shuffle", action=argparse.BooleanOptionalAction, default=True)
    add("--drop-last", action="store_true", help="skip each epoch's short last batch")

    add = parser.add_argument_group("a folder of images").add_argument
    add("--image-size", **SEVERAL, type=int, metavar="N", help="a side, or height and width (default: 224, if open)")
    add("--mean", **SEVERAL, type=float, metavar="X", help="of pixels from 0 to 1 (default: ImageNet's)")
    add("--std", **SEVERAL, type=float, metavar="X")
    add("--channels", choices=("RGB", "BGR"))
    add("--augment", action=argparse.BooleanOptionalAction, help="whether to crop and mirror at random (default: yes)")

    add = parser.add_argument_group("text").add_argument
    add("--max-length", type=int, metavar="N", help="cut examples after N tokens (default: 2048, or the model's most)")
    add("--tokenizer", metavar="FOLDER", help="(default: the model's)")
    add("--sample", metavar="PROMPT", help="print the model's answer after each epoch")

    shared.add_selection(parser)
    add = parser.add_argument_group("a model with state").add_argument
    add("--carry", nargs=2, action="append", metavar=("INPUT", "OUTPUT"), help="a state, and its next value")
    add("--window", type=int, metavar="N", help="the chunks that a gradient crosses (default: 16)")

    add = parser.add_argument_group("head and loss").add_argument
    add("--head", type=int, metavar="N", help="add pooling and a linear layer with N outputs")
    add("--replace-head", action="store_true", help="put it in place of the model's last layer")
    add("--pooling", choices=POOLINGS, help="(default: mean)")
    add("--mask", metavar="INPUT", help="marks the positions to pool (default: attention_mask)")
    add("--class-weights", **SEVERAL, type=float, metavar="X")
    add("--pos-weight", type=float, metavar="X")
    add("--label-smoothing", type=float, metavar="X")
    add("--ignore-index", type=int, metavar="N")
    add("--axis", type=int, metavar="N", help="the class axis (default: the last)")
    add("--sigma", type=float, metavar="X", help="for smooth_l1 (default: 1)")
    add("--temperature", type=float, metavar="X", help="for distillation (default: 2)")
    add("--gamma", type=float, metavar="X", help="for focal (default: 2)")
    add("--beta", type=float, metavar="X", help="for dpo (default: 0.1)")
    add("--blank", type=int, metavar="N", help="for ctc (default: 0)")
    add("--sample-weight", metavar="COLUMN", help="a weight for each row")

    add = parser.add_argument_group("optimiser").add_argument
    add("--optimizer", default="adamw", metavar="NAME", help=f"{', '.join(NAMED)} (default: adamw)")
    add("--lr", type=float, metavar="X", help="(default: 0.001)")
    add("--momentum", type=float, metavar="X")
    add("--weight-decay", type=float, metavar="X")
    add("--no-decay", **SEVERAL, metavar="PATTERN", help="weights to spare from the decay")
    add("--clip-norm", type=float, metavar="X", help="the largest norm of all gradients together")
    add("--accumulate", type=int, metavar="N", help="update once for every N batches")
    add("--warmup", type=int, metavar="N", help="raise the learning rate over N updates")
    add("--schedule", choices=_SCHEDULES, help="then lower it to 0 by the end")
    add("--rate", nargs=2, action="append", metavar=("PATTERN", "X"), help="multiply these weights' rate by X")
    add("--moving-average", type=float, metavar="DECAY", help="validate and export an average of the weights")
    add("--plateau", type=int, metavar="N", help="divide the rate by 10 after more than N epochs without a gain")

    add = parser.add_argument_group("validation and records").add_argument
    add("--validation", metavar="DATA|SHARE", help="a file, or a share of the rows such as 0.2")
    add("--metrics", **SEVERAL, default=[], metavar="NAME", help=", ".join(scores.NAMED))
    add("--patience", type=int, metavar="N", help="stop after N epochs without a gain")
    add("--monitor", default="val_loss", metavar="COLUMN", help="what must gain (default: val_loss)")
    add("--tensorboard", metavar="FOLDER")
    add("--history", metavar="FILE.csv")
    add("--plot", metavar="FILE.png")
    add("--checkpoint", metavar="FOLDER", help="saved after each epoch (default: OUT.onnx.checkpoint, on Ctrl-C)")
    add("--checkpoint-every", type=int, metavar="N", help="and every N steps")
    add("--resume", action="store_true", help="go on from the checkpoint, with its model, loss and optimiser")
    parser.set_defaults(distributed=False, default_of=parser.get_default)


def _configured(kind: Any, label: str, **options: Any) -> Any:
    known = {field.name for field in dataclasses.fields(kind)}
    for name in given(**options):
        if name not in known:
            raise InputError(f"--{name.replace('_', '-')} does not apply to {label}.")
    return kind(**given(**options))


def _loss(arguments: argparse.Namespace) -> Any:
    names: tuple[str, ...] = ("class_weights", "pos_weight", "label_smoothing", "ignore_index", "axis", "sigma")
    names += ("temperature", "gamma", "blank", "beta", *["pooling"] * (arguments.loss == "contrastive"))
    options = {name: getattr(arguments, name) for name in names}
    options["sample_weight"] = True if arguments.sample_weight else None
    if arguments.loss != "none":
        return _configured(type(losses.resolve(arguments.loss)), arguments.loss, **options)
    if given(**options):
        raise InputError("With --loss none the model's output is the loss, so the options of losses do not apply.")
    return None


def _optimizer(arguments: argparse.Namespace) -> Chain:
    links: list[Any] = []
    if arguments.accumulate is not None:
        links.append(optim.Accumulate(arguments.accumulate))
    if arguments.clip_norm is not None:
        links.append(optim.ClipByGlobalNorm(arguments.clip_norm))
    if arguments.schedule:
        links.append(_SCHEDULES[arguments.schedule](warmup=arguments.warmup or 0))
    elif arguments.warmup:
        links.append(optim.Warmup(arguments.warmup))
    if arguments.rate:
        links.append(optim.Rates({pattern: _number(factor) for pattern, factor in arguments.rate}))
    if arguments.moving_average is not None:
        links.append(optim.MovingAverage(arguments.moving_average))
    options = {name: getattr(arguments, name) for name in ("lr", "momentum", "weight_decay", "no_decay")}
    optim.chain(arguments.optimizer)  # to refuse an unknown name
    return optim.chain(*links, _configured(NAMED[arguments.optimizer], arguments.optimizer, **options))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"--rate takes a pattern and then a number, but {text!r} is none.") from None


def _new_trainer(arguments: argparse.Namespace, scratch: Path) -> CommandTrainer:
    options = {**shared.selection(arguments), "loss": _loss(arguments), "optimizer": _optimizer(arguments)}
    options |= {"precision": arguments.precision, "recompute": arguments.recompute}
    options |= {
        "distributed": arguments.distributed,
        "carry": arguments.carry and dict(arguments.carry),
        "window": arguments.window,
    }
    model, head = (
        arguments.model,
        given(pooling=arguments.pooling, mask=arguments.mask, replace=arguments.replace_head or None),
    )
    if arguments.head is not None:
        model = scratch / "model.onnx"  # a file, as the model may be too large for a ModelProto
        add_head(arguments.model, arguments.head, output=options.pop("output"), seed=arguments.seed, path=model, **head)
    elif head.keys() - {"pooling" if arguments.loss == "contrastive" else ""}:
        raise InputError("--pooling, --mask and --replace-head need --head N.")
    return CommandTrainer(
        model, arguments.backend, labels=arguments.labels, threads=arguments.threads, seed=arguments.seed, **options
    )


def _data_file(arguments: argparse.Namespace, path: str) -> DataFile | ImageFolder | TextData:
    text = given(max_length=arguments.max_length, tokenizer=arguments.tokenizer)
    if arguments.loss in shared.TEXT_LOSSES and is_text_file(path):
        return TextData(path, **text)
    if text:
        raise InputError(
            f"--max-length and --tokenizer are for JSON Lines, with --loss {' or '.join(shared.TEXT_LOSSES)}."
        )
    images = given(size=arguments.image_size, **{name: getattr(arguments, name) for name in _IMAGE_OPTIONS})
    if Path(path).is_dir():
        return ImageFolder(path, **images)
    if images:
        raise InputError(
            f"--image-size, --{', --'.join(_IMAGE_OPTIONS)} are for a folder of images, which '{path}' is not."
        )
    target = arguments.target
    if arguments.sample_weight:
        target = {"target": target or "target", "sample_weight": arguments.sample_weight}
    return DataFile(
        path, target=target, ignore=arguments.ignore, decimal=arguments.decimal, comments=arguments.comments
    )


def _validation(arguments: argparse.Namespace) -> DataFile | ImageFolder | TextData | float | None:
    try:
        return None if arguments.validation is None else float(arguments.validation)
    except ValueError:
        return _data_file(arguments, arguments.validation)


def run(arguments: argparse.Namespace) -> None:
    destinations = list(filter(None, (arguments.destination, arguments.history, arguments.plot)))
    shared.check_destinations(arguments, destinations, list(filter(None, (arguments.data, arguments.validation))))
    if arguments.plot:
        history.figure_class()
    folder = Path(arguments.checkpoint or f"{Path(arguments.destination)}.checkpoint")
    if not arguments.resume and (folder / checkpoint.MANIFEST).exists():
        raise InputError(
            f"'{folder}' holds a checkpoint. Pass --resume to go on from it, or remove it to start afresh."
        )
    with tempfile.TemporaryDirectory(prefix="ort-ops-", ignore_cleanup_errors=True) as scratch:
        if arguments.resume:
            trainer = CommandTrainer.load(
                folder, arguments.backend, threads=arguments.threads, distributed=arguments.distributed
            )
            resuming.compare(arguments, trainer.command, folder)
            trainer.lr = trainer.lr if arguments.lr is None else arguments.lr
        else:
            trainer = _new_trainer(arguments, Path(scratch))
            trainer.remember(resuming.record(arguments))
        _fit(trainer, arguments, folder)
        try:
            trainer.export(arguments.destination, overwrite=arguments.overwrite, merge=arguments.merge)
        except Error as error:
            trainer.save(folder)
            raise InputError(f"{error} The run is saved in '{folder}'; --resume writes the model again.") from None
    if trainer.rank:
        return
    if arguments.history:
        trainer.history.to_csv(arguments.history)
    if arguments.plot:
        trainer.history.plot(arguments.plot)
    if not arguments.quiet:
        if trainer.labels is not None:
            print(f"Classes, numbered from 0: {json.dumps(trainer.labels, ensure_ascii=False)}")
        print(f"Wrote {arguments.destination} after {trainer.steps} steps on the {trainer.backend} back end.")


def _fit(trainer: CommandTrainer, arguments: argparse.Namespace, folder: Path) -> None:
    if arguments.epochs < 1:
        raise InputError(f"--epochs is {arguments.epochs}, but must be 1 or more.")
    trainer.end_at(arguments.epochs, rescue_folder=folder)
    steps_before, watchers = trainer.steps, list[callbacks.Callback]()
    if arguments.plateau is not None:
        watchers.append(callbacks.ReduceOnPlateau(arguments.monitor, patience=arguments.plateau))
    if arguments.sample is not None:
        watchers.append(callbacks.Sample(arguments.sample))
    if arguments.tensorboard:
        watchers.append(callbacks.TensorBoard(arguments.tensorboard))
    try:
        trainer.fit(
            _data_file(arguments, arguments.data),
            arguments.epochs,
            arguments.batch_size,
            shuffle=arguments.shuffle,
            drop_last=arguments.drop_last,
            validation=_validation(arguments),
            metrics=arguments.metrics,
            patience=arguments.patience,
            monitor=arguments.monitor,
            callbacks=watchers,
            checkpoint=folder if arguments.checkpoint or arguments.checkpoint_every or arguments.resume else None,
            checkpoint_every=arguments.checkpoint_every,
            progress=False if arguments.quiet else None,
        )
    except Error as error:
        if trainer.steps - steps_before < _STEPS_WORTH_SAVING:
            raise
        trainer.save(folder)
        raise InputError(f"{error} The run is saved in '{folder}'; --resume goes on from there.") from None
    except KeyboardInterrupt:
        if (folder / checkpoint.MANIFEST).exists() and not trainer.rank:
            print("To go on, run the same command with --resume.", file=sys.stderr)
        raise
