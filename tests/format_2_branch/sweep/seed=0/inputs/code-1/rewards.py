def varied(response, answer):
    return (sum(map(ord, response)) + int(answer)) % 5 / 4
