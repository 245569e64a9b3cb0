from pathlib import Path

from support import get_client_rows, load_test_population

from fedexp.data.text import SPECIAL_TOKENS


def test_plays_with_stage_directions_keep_only_speech_of_each_speaker(working_directory):
    speech = "**KING**  \nGo! _[Aside]_  \nNow.\n\n_Exit_\n\n"
    Path("lear.md").write_text(f"# Lear\n\nA preface\n\n{speech * 4}## ACT II\n\n**FOOL**\nNo\n")
    population = load_test_population("dataset=plays dataset.path=lear.md")
    tokens = [*SPECIAL_TOKENS, *population.encoder.token_encoder.vocabulary]
    speeches = {
        client: "".join(tokens[token_id] for token_id in y[0] if token_id)
        for client, (_, y) in get_client_rows(population).items()
    }
    assert speeches == {"lear/FOOL": "No<end>", "lear/KING": "Go!\nNow.<end>"}
