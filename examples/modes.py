"""The `--mode` option that the examples share: a scripted model by default, or Gemini."""

import argparse
import os
import warnings

from kitaru_adk import KitaruUsageError, require_google_credentials

GEMINI = os.environ.get("GEMINI_MODEL", "gemini-flash-latest")

# ADK announces each of its experimental features that a run touches, tool confirmation among them.
warnings.filterwarnings("ignore", message=r"\[EXPERIMENTAL\]")


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument(
        "--mode",
        choices=["offline", "live"],
        default="offline",
        help="offline (the default) uses a scripted model; live calls Gemini, by API key or Vertex AI",
    )
    arguments = parser.parse_args()
    if arguments.mode == "live":
        try:
            require_google_credentials()
        except KitaruUsageError as error:
            parser.exit(2, f"Error: {error}\n")
    return arguments
