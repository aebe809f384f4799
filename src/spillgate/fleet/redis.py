"""The fleet's store on Redis or Valkey: one script call for each batch of buckets.

Format 1. `spillgate:1:<fleet>:<resource>:<tenant>` holds "balance demand time", and `spillgate:1:<fleet>`
holds "presence time". Times are the server's, so hosts need not agree. Every key expires.
"""

from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from spillgate.admission.tenancy.bucket import DEMAND_MEMORY, LAZY, FleetBalance, UsageReport
from spillgate.extras import needs

with needs("redis"):
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

FORMAT = 1
TIMEOUT = 1.0  # seconds
PRESENCE_MEMORY = 20.0  # seconds: each process adds the time that it was there, and the sum fades over this

_SCRIPT = f"""
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function read(key)
  local numbers = {{}}
  for word in string.gmatch(redis.call('GET', key) or '', '%S+') do numbers[#numbers + 1] = tonumber(word) end
  return numbers
end

local old = read(KEYS[1])
local presence = (old[1] or 0) * math.exp(-math.max(0, now - (old[2] or now)) / {PRESENCE_MEMORY}) + ARGV[1]
redis.call('SET', KEYS[1], string.format('%.9g %.6f', presence, now), 'EX', 120)
local answer = {{string.format('%.9g', presence)}}

for i = 2, #KEYS do
  local rate, burst = tonumber(ARGV[4 * i - 6]), tonumber(ARGV[4 * i - 5])
  old = read(KEYS[i])
  local elapsed = math.max(0, now - (old[3] or now))
  -- Use is reported late, so it is set against what was earned meanwhile, but not against a long idle time.
  local earned = math.min((old[1] or burst) + rate * elapsed, burst + rate * math.min(elapsed, 1))
  local balance = math.min(burst, earned - ARGV[4 * i - 4])
  local demand = (old[2] or 0) * math.exp(-elapsed / {DEMAND_MEMORY}) + ARGV[4 * i - 3]
  local lasts = math.ceil(math.min((burst - balance) / rate, 1e9)) + 60
  redis.call('SET', KEYS[i], string.format('%.15g %.9g %.6f', balance, demand, now), 'EX', lasts)
  answer[i] = string.format('%.15g %.9g', balance, demand)
end
return answer
"""


class RedisStore:
    def __init__(self, url: str) -> None:
        """`url` is redis-py's, and may end in `#name` to keep fleets apart. No connection is left open."""
        name = url.partition("#")[2]
        self._prefix = f"spillgate:{FORMAT}:{quote(name or 'default', safe='')}".encode()
        self._client = _client(url)
        self._script = self._client.register_script(_SCRIPT)
        _check_kind(self._client)

    def exchange(self, reports: Sequence[UsageReport], elapsed: float) -> tuple[list[FleetBalance], float]:
        keys, numbers = [self._prefix], [min(elapsed, 2 * LAZY)]
        for report in reports:
            keys.append(
                self._prefix + f":{report.resource}:{report.tenant}".encode(errors="backslashreplace")
            )
            numbers += *report.rate_limit, report.used, report.asked
        try:  # redis-py sends a number's repr, which for numpy's floats is no number
            presence, *answers = self._script(keys, [float(each) for each in numbers])
        except redis.TimeoutError as error:
            raise TimeoutError(str(error)) from None
        except redis.ResponseError as error:  # Redis quotes a command that it lacks, even with a password
            self._client.connection_pool.disconnect()  # after a failover, the address leads to another node
            raise redis.ResponseError(str(error).partition(", with args")[0]) from None
        statements = [FleetBalance(*map(float, answer.split())) for answer in answers]
        return statements, float(presence) / PRESENCE_MEMORY


def _check_kind(client: redis.Redis) -> None:
    """A server that is down may come up later. A cluster never runs a script with keys on several nodes."""
    try:
        is_cluster = client.info("cluster").get("cluster_enabled")
    except redis.RedisError:
        return
    finally:
        client.connection_pool.disconnect()
    if is_cluster:
        raise ValueError(
            "fleet is a Redis Cluster, which cannot share quotas; give a server that is no cluster"
        )


def _client(url: str) -> redis.Redis:
    """The library's own messages about a URL may quote its password, so none is passed on."""
    try:
        parts = urlsplit(url)
        if parts.scheme != "unix" and "@" in (parts.path if parts.hostname else url):
            raise ValueError  # the library would take the start of the password for the address
        client = redis.Redis.from_url(
            url.partition("#")[0],
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 0),  # a script that timed out may have run
        )
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # only this checks the options; it opens no socket
    except (ValueError, TypeError, redis.RedisError):
        raise ValueError(
            "fleet is not a valid URL; percent-encode any / ? or # in its password, "
            "and give only options that redis-py has for its scheme"
        ) from None
    return client
