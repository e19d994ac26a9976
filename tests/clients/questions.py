"""What the tests ask, through whichever client."""

from typing import Literal

from pydantic import BaseModel

MODEL = "smol"
CAPITAL = "What is the capital of France?"
WEATHER = "What is the weather in Paris?"
FORECAST = "Sunny, 21 degrees"
TOO_LONG = "word " * 2000


class Weather(BaseModel):
    """Gives the weather in a city."""

    city: Literal["Paris", "Rome"]


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    certain: bool
