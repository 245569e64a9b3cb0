import numpy as np
from support import get_client_rows, load_test_population


def test_synthetic_with_defaults_matches_paper_distribution(working_directory):
    clients = get_client_rows(load_test_population("dataset=synthetic"))
    assert len(clients) == 30
    assert min(len(y) for _, y in clients.values()) >= 45
    centred = np.concatenate([x - x.mean(axis=0) for x, _ in clients.values()])
    assert np.allclose(centred.var(axis=0), np.arange(1, 61) ** -1.2, rtol=0.1)
    assert np.std([x.mean() for x, _ in clients.values()]) > 0.7
    iid_clients = get_client_rows(load_test_population("dataset=synthetic dataset.iid=true"))
    assert np.std([x.mean() for x, _ in iid_clients.values()]) < 0.01
