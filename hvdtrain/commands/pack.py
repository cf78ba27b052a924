"""Writes a data set, in any supported format, as WebDataset shards. If it is interrupted, run it again to resume."""

import os
import time
from collections.abc import Sequence

from hvdtrain.commands.arguments import Parser, path, positive
from hvdtrain.commands.data_flags import add_data_flags, request_from
from hvdtrain.config.loading import parse
from hvdtrain.config.schema import DEFAULTS
from hvdtrain.errors import UserError
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import join_lines, shell_word


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("pack", __doc__)
    parser.add_argument("source", nargs="?", type=path, help="the data set, as for --data-dir")
    parser.add_argument("target", type=path, help="a new folder for the shards")
    add_data_flags(parser)
    parser.add_argument(
        "--shorter-side",
        type=positive,
        metavar="PIXELS",
        help="shrink larger images so that their shorter side has this size",
    )
    parser.add_argument(
        "--quality",
        type=int,
        choices=range(1, 101),
        default=90,
        metavar="1-100",
        help="the JPEG quality of images that are encoded again [default: 90]",
    )
    parser.add_argument(
        "--shard-images",
        type=positive,
        default=2000,
        metavar="N",
        help="the number of images in a shard [default: 2000]",
    )
    parser.add_argument(
        "--threads",
        type=positive,
        default=len(os.sched_getaffinity(0)),
        help="the number of threads [default: one for each core]",
    )
    parser.add_argument(
        "--max-skipped-share",
        default=DEFAULTS["max_skipped_share"],
        metavar="X",
        help="stop if more than this fraction of a split is unreadable [default: %(default)s]",
    )
    options = parser.parse(arguments)
    _, max_skipped_share = parse("max_skipped_share", options.max_skipped_share, "--max-skipped-share")
    request = request_from(options, options.source)
    if options.target.resolve().is_relative_to(request.root.resolve()):
        raise UserError(f"{options.target} lies inside the data set. Choose a folder outside it.")
    from hvdtrain.data.index_cache import open_or_build
    from hvdtrain.data.tools import report
    from hvdtrain.data.tools.packing import Packing, begun_in, pack
    from hvdtrain.runtime.console import Console
    from hvdtrain.runtime.terminal import terminal_width

    width = terminal_width()
    console = Console(speaks=True, width=width)
    began = time.monotonic()
    done = 0

    def on_indexing(files: int) -> None:
        console.busy(f"Indexing the data: {files:,} files so far")

    index = open_or_build(request, on_indexing, begun_in(options.target))

    def on_progress(images: int) -> None:
        nonlocal done
        done += images
        if width:
            console.advance(done, len(index.all_rows), "packing", "", "image")
        else:
            console.busy(f"{done:,} of {len(index.all_rows):,} images")

    console.say(join_lines(report.short_form(index)))
    try:
        packing = Packing(
            shorter_side=options.shorter_side,
            quality=options.quality,
            shard_images=options.shard_images,
            threads=options.threads,
            max_skipped_share=max_skipped_share,
        )
        skipped = pack(index, options.target, packing, on_progress)
    except OSError as error:
        raise UserError(f"Packing stopped: {error}. Fix that, and run the same command to go on.") from None
    finally:
        console.close_bar()
    for image in skipped:
        console.say(f"WARNING: left out the unreadable image {image.name}: {image.reason}")
    seconds = time.monotonic() - began
    console.say(
        f"Packed {done - len(skipped):,} images in {seconds:.0f} s. Use --data-dir {shell_word(options.target)}"
    )
    return 0
