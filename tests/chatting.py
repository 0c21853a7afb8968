"""Gives a small model a chat template, which writes BOS itself."""

import copy

TEMPLATE = "<s>{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}assistant:"


def chatting(model):
    model.tokenizer = copy.copy(model.tokenizer)
    model.tokenizer.chat_template = TEMPLATE
    return model
