import pytest
import tokenizers

from tests.support.models import save_random
from tests.support.server import serving

SCRIPT = [
    "<think>Hm.</think>",
    "\nLooking.\n<tool_",
    'call>\n{"name": "weather", "arguments": {"ci',
    'ty": "Kyiv"}}\n</tool_call>',
    '\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
]
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
)


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A server and the settings under which it says SCRIPT, which no model this small would.

    Each piece is a token. Biases rank them, and a penalty retires each one once it is said.
    """
    folder = tmp_path_factory.mktemp("scripted")
    save_random(folder, vocabulary=49200)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(SCRIPT)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    order = [*map(tokenizer.token_to_id, SCRIPT), 2]
    biases = {token: 200 - 15 * rank for rank, token in enumerate(order)}
    with serving(folder) as server:
        yield server, {"logit_bias": biases, "presence_penalty": 100, "temperature": 0}
