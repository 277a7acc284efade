defmodule Peer do
  @moduledoc """
  Another BEAM, in an OS process of its own, to run code on as if in its shell.

  It is driven through its standard input, so this node needs no distribution. Peers that are to
  talk to each other listen on loopback only.
  """

  defstruct [:pid, :os_pid, :node]

  @type t :: %__MODULE__{pid: pid, os_pid: String.t(), node: node}

  @doc "Starts a node with EXLA running. Takes `:env`, `:args`, `:exec` and `:name` for `:peer`."
  @spec start(keyword) :: t
  def start(options \\ []) do
    # `-pa` reverses its folders, and consolidated protocols must stay in front.
    paths = Enum.reverse(Enum.reject(:code.get_path(), &List.starts_with?(&1, :code.root_dir())))
    env = for {key, value} <- options[:env] || [], do: {to_charlist(key), to_charlist(value)}
    args = Enum.map(options[:args] || [], &to_charlist/1) ++ [~c"-pa" | paths]
    peer = %{connection: :standard_io, env: env, args: args, wait_boot: :timer.minutes(2)}
    {:ok, pid, node} = :peer.start(Map.merge(Map.new(options), peer))
    # Its output goes to the terminal, even if the caller's is redirected.
    Process.group_leader(pid, Process.whereis(:user))
    call = &:peer.call(pid, &1, &2, &3, :infinity)

    call.(:application, :set_env, [[exla: Application.get_all_env(:exla)]])
    {:ok, _} = call.(:application, :ensure_all_started, [:exla])
    # One long-lived process holds the variables, and so the tensors.
    call.(Code, :eval_string, ["{:ok, _} = Agent.start(fn -> [] end, name: :shell)"])
    %__MODULE__{pid: pid, os_pid: call.(System, :pid, []), node: node}
  end

  @doc "Starts nodes that are connected by Erlang distribution."
  @spec start_connected(pos_integer, keyword) :: [t]
  def start_connected(count, options \\ []) do
    {:ok, socket} = :gen_tcp.listen(0, ip: {127, 0, 0, 1})
    {:ok, port} = :inet.port(socket)
    :gen_tcp.close(socket)
    cookie = Base.encode16(:rand.bytes(16))

    # One port on several loopback addresses spares an epmd.
    peers =
      for index <- 1..count do
        args =
          ~w(-start_epmd false -setcookie #{cookie} -kernel erl_epmd_node_listen_port #{port})

        args = args ++ ~w(-kernel inet_dist_use_interface {127,0,0,#{index}})
        start([name: :peer, host: ~c"127.0.0.#{index}", longnames: true, args: args] ++ options)
      end

    for from <- peers, to <- peers, do: true = call(from, Node, :connect, [to.node])
    peers
  end

  @doc """
  Runs a block on the peer and returns its value. Its variables stay for later blocks, and `binding`
  adds to them.
  """
  defmacro on(peer, binding \\ [], do: block) do
    block =
      Macro.prewalk(block, &with({:__aliases__, _, _} <- &1, do: Macro.expand(&1, __CALLER__)))

    quote do: Peer.eval(unquote(peer), unquote(Macro.escape(block)), unquote(binding))
  end

  @spec eval(t, Macro.t(), keyword) :: term
  def eval(peer, quoted, binding) do
    step = """
    Agent.get_and_update(:shell, fn variables ->
      try do
        {value, variables} = Code.eval_quoted(quoted, Keyword.merge(variables, binding))
        {{:ok, value}, variables}
      rescue
        error -> {{:error, error, __STACKTRACE__}, variables}
      end
    end, :infinity)
    """

    case call(peer, Code, :eval_string, [step, [quoted: quoted, binding: binding]]) do
      {{:ok, value}, _} -> value
      {{:error, error, stacktrace}, _} -> reraise error, stacktrace
    end
  end

  @doc "Loads a module on the peer, given what its `defmodule` returned."
  @spec load(t, {:module, module, binary, term}) :: t
  def load(peer, {:module, module, code, _}) do
    {:module, _} = call(peer, :code, :load_binary, [module, ~c"nofile", code])
    peer
  end

  @spec call(t, module, atom, list) :: term
  def call(peer, module, function, arguments),
    do: :peer.call(peer.pid, module, function, arguments, :infinity)

  @doc "Ends the node in an orderly way, unless it is gone."
  @spec stop(t) :: :ok
  def stop(peer) do
    if Process.alive?(peer.pid), do: :peer.cast(peer.pid, :erlang, :halt, [])
    await_exit(peer)
  end

  @doc "Ends the node with SIGKILL."
  @spec kill(t) :: :ok
  def kill(peer) do
    if Process.alive?(peer.pid), do: System.shell("kill -KILL #{peer.os_pid}")
    await_exit(peer)
  end

  defp await_exit(peer) do
    if File.exists?("/proc/#{peer.os_pid}"), do: Process.sleep(2) && await_exit(peer), else: :ok
  end
end
