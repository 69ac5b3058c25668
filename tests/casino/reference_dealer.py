"""A reference implementation of casino blackjack, which consumes the kernel's random numbers."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np

from fastmc.kernels.random.streams import make_root_key, next_bits, open_stream


def compute_total(cards):
    soft = 1 in cards and sum(cards) <= 11
    return sum(cards) + 10 * soft, soft


def iterate_lane_words(seed, lane):
    with np.errstate(over="ignore"):
        generator = open_stream(make_root_key(seed), 0, np.array([lane // 2], np.uint64))
    while True:
        generator, bits = next_bits(generator)
        yield int(bits[0]) >> 32 * (lane % 2) & 0xFFFFFFFF


class Dealer:
    def __init__(self, casino, player, random_words):
        self.casino, self.player, self.random_words = casino, player, random_words
        self.word_count = 0
        self.tags = [0, *map(Fraction, player.tags)]
        self.decks = 1 if casino.decks == math.inf else casino.decks

    def draw_word(self):
        self.word_count += 1
        return next(self.random_words)

    def draw_card(self):
        if not self.shoe:
            self.shoe, self.discards, self.has_run_out = sorted(self.discards), [], True
        index = self.draw_word() * len(self.shoe) >> 32
        card = self.shoe[index] if self.casino.decks == math.inf else self.shoe.pop(index)
        self.on_table.append(card)
        return card

    def get_count(self):
        seen = self.discards + self.on_table
        running = self.player.starts_at(self.casino.decks) + sum(self.tags[card] for card in seen)
        running -= sum(self.tags[card] for card in self.hole)
        unseen = len(self.shoe) + len(self.hole)
        if not self.player.balanced:
            return math.floor(running)
        return math.floor(52 * running / unseen) if unseen else math.inf

    def choose_play(self, cards, up_card, hand_count):
        """Return the letter of the player's play for `cards` against `up_card`."""
        casino, (points, soft), has_two_cards = self.casino, compute_total(cards), len(cards) == 2
        aces = hand_count > 1 and cards[0] == 1
        splits = has_two_cards and cards[0] == cards[1] and hand_count < casino.split_hands
        splits = splits and (not aces or casino.resplit_aces)
        by_total = f"{'soft' if soft else 'hard'} {points}"
        row = f"pair {'A' if cards[0] == 1 else cards[0]}" if splits else by_total

        def resolve_code(code):
            return {"Ph": "P" if casino.double_after_split else "H"}.get(code, code)

        code = resolve_code(self.player.chart[row, up_card])
        index = self.player.indices.get((row, up_card))
        if index is None and code not in ("P", "Rp"):
            index = self.player.indices.get((by_total, up_card))
        if index is not None:
            may_surrender = has_two_cards and hand_count == 1 and casino.surrender
            indices = index if isinstance(index, list) else [index]
            codes = [resolve_code(x[1] if self.get_count() >= x[0] else x[2]) for x in indices]
            surrender_indexed = "R" in (indices[-1][1][0], indices[-1][2][0])
            surrenders = (codes[-1] if surrender_indexed else code)[0] == "R"
            code = "Rh" if surrenders and may_surrender else codes[0]
        totals = {"any": range(22), "9-11": (9, 10, 11), "10-11": (10, 11)}[casino.double]
        if code[0] == "R" and not (has_two_cards and hand_count == 1 and casino.surrender):
            code = code[1].upper()
        doubles = (
            has_two_cards and points in totals and (hand_count == 1 or casino.double_after_split)
        )
        if code[0] == "D" and not doubles:
            code = code[1].upper()
        return "S" if aces and not casino.hit_split_aces and code != "P" else code[0]

    def play_hands(self, first, second, up_card):
        """Play the cards `first` and `second`, and return each hand's total and bet."""
        hand_count, done = 1, []
        while len(done) < hand_count:
            cards, bet = [first, self.draw_card() if hand_count > 1 else second], 1
            while (
                compute_total(cards)[0] <= 21
                and bet == 1
                and (play := self.choose_play(cards, up_card, hand_count)) != "S"
            ):
                if play == "P":
                    hand_count, cards = hand_count + 1, [first]
                bet += play == "D"
                cards.append(self.draw_card())
            done.append((compute_total(cards)[0], bet))
        return done

    def play_round(self):
        casino, insurance = self.casino, self.player.insurance
        up_card, first, second = self.draw_card(), self.draw_card(), self.draw_card()
        insured = up_card == 1 and insurance is not None and self.get_count() >= insurance
        self.hole = [self.draw_card()] if casino.peek else []
        if not casino.peek:
            self.draw_word()
        dealer, natural, hands = [up_card, *self.hole], compute_total([first, second])[0] == 21, []
        surrenders = not natural and self.choose_play([first, second], up_card, 1) == "R"
        if not natural and not surrenders:
            peeked = compute_total(dealer)[0] == 21
            hands = [(0, 1)] if peeked else self.play_hands(first, second, up_card)
        if any(points <= 21 for points, _ in hands):
            while compute_total(dealer) < (17, False) or (
                casino.dealer_hits_soft_17 and compute_total(dealer) == (17, True)
            ):
                dealer.append(self.draw_card())
        needs_natural_check = natural or insured or (surrenders and casino.surrender == "late")
        if needs_natural_check and dealer in ([1], [10]):
            dealer.append(self.draw_card())
        dealer_total = compute_total(dealer)[0]
        has_natural, self.hole = dealer_total == 21 and len(dealer) == 2, []
        win = insured * (1 if has_natural else -0.5)
        if natural:
            return win + (0 if has_natural else casino.natural_pays)
        if surrenders:
            return win - (1 if has_natural and casino.surrender == "late" else 0.5)
        for points, bet in hands:
            loses = points > 21 or has_natural or points < dealer_total <= 21
            win += bet * (-1 if loses else 0 if points == dealer_total else 1)
        return win

    def play_shoe(self):
        """Yield each round's count and win."""
        self.shoe = sorted([*range(1, 10), 10, 10, 10, 10] * 4 * self.decks)
        self.discards, self.hole, self.has_run_out = [], [], False
        while not self.has_run_out and len(self.discards) < (self.casino.cut_card or 1):
            self.on_table = []
            yield self.get_count(), self.play_round()
            self.discards += self.on_table
        while self.word_count % 4:
            self.draw_word()


def count_rounds(casino, player, seed, lane_count, shoe_count):
    """Return the rounds by (count, win), if `lane_count` lanes each play `shoe_count` shoes."""
    histogram = Counter()
    for lane in range(lane_count):
        dealer = Dealer(casino, player, iterate_lane_words(seed, lane))
        for _ in range(shoe_count):
            histogram.update(dealer.play_shoe())
    return histogram
