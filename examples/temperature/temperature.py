def warmest(readings: list[float]) -> float:
    return min(readings)
